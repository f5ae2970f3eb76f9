// A Plotly heatmap that can repaint in a millisecond or two. A Plotly redraw takes ten times that, so while only the
// cells change they are sketched on a canvas above the plot. Plotly catches up at rest, or when a pointer arrives.

import { h } from "../lib/dom.js";
import { Plot, channels, theme } from "./plot.js";

export const AT_REST = 400; // milliseconds: the patience of a map that no tokens are coming to
const SHADES = 2040; // every stop of both maps' scales falls on a whole shade
/** @type {Map<string, Uint32Array>} */
const palettes = new Map();

/** @param {number[]} rgb */
const pixel = (rgb) => new Uint32Array(new Uint8ClampedArray([...rgb, 255]).buffer)[0];

/** @param {[number, string][]} colorscale */
function palette(colorscale) {
  /** @param {unknown} _ @param {number} at */
  const shade = (_, at) => {
    const upper = Math.max(
      1,
      colorscale.findIndex(([stop]) => stop >= at / SHADES),
    );
    const [[from, low], [to, high]] = colorscale.slice(upper - 1);
    const share = (at / SHADES - from) / (to - from);
    return pixel(channels(low).map((value, part) => value + (channels(high)[part] - value) * share));
  };
  const colours = palettes.get(`${colorscale}`) ?? Uint32Array.from({ length: SHADES + 1 }, shade);
  palettes.set(`${colorscale}`, colours);
  return colours;
}

export class Heatmap extends Plot {
  #canvas = h("canvas");
  #cover = h("div", { class: "kv-sketch", hidden: true }, this.#canvas);
  /** As Plotly last drew it. */
  #across = "";
  #axisWaits = false;
  #catchUp = 0;
  #patience = 0;
  #inSight = false;
  #sight = new IntersectionObserver((entries) => {
    this.#inSight = entries[entries.length - 1].isIntersecting;
    if (this.#inSight && !this.#cover.hidden) this.sketch(this.#patience);
  });

  /** @param {(box: Box) => Figure | null} figure @param {import("./plot.js").PlotSettings} settings */
  constructor(figure, settings) {
    super(figure, settings);
    this.element.append(this.#cover);
    this.element.addEventListener("pointerenter", () => this.#cover.hidden || this.draw());
    this.#sight.observe(this.element);
  }

  resized() {
    this.#across = "";
    if (!this.box.width) this.element.classList.add("kv-outdated");
    this.sketch(this.#patience);
  }

  dispose() {
    this.#sight.disconnect();
    super.dispose();
  }

  /** @param {Figure | null} figure */
  render(figure) {
    clearTimeout(this.#catchUp);
    this.#across = `${figure?.layout.xaxis.range}`;
    this.#axisWaits = false;
    this.element.classList.remove("kv-outdated");
    super.render(figure);
    this.#cover.hidden = true;
  }

  /** The cover is up for as long as Plotly is behind. @param {number} milliseconds */
  #drawAfter(milliseconds) {
    if (this.#axisWaits && milliseconds > AT_REST) return; // or a long answer would have no axis until its end
    clearTimeout(this.#catchUp);
    this.#cover.hidden = false;
    this.#catchUp = setTimeout(() => this.draw(), milliseconds);
  }

  /**
   * Like `draw`, but quick. Plotly follows after `patience` milliseconds of rest, and a map that is out of sight waits
   * for that. So does a new axis of positions while tokens are coming.
   * @param {number} patience
   */
  sketch(patience) {
    this.#patience = patience;
    if (!this.box.width) return;
    if (!this.#inSight) return this.#drawAfter(patience);
    const figure = this.figure(this.box);
    if (!figure || this.element.matches(":hover")) return this.render(figure);
    const { margin, xaxis } = figure.layout;
    const outdated = `${xaxis.range}` !== this.#across;
    if (outdated && margin.b && patience <= AT_REST && !this.#axisWaits) return this.render(figure);
    this.element.classList.remove("kv-blank");
    const { z, zmax, colorscale } = figure.data[0];
    const [width, height, colours, blank] = [
      z[0].length,
      z.length,
      palette(colorscale),
      pixel(channels(theme().paper)),
    ];
    const image = new ImageData(width, height);
    const pixels = new Uint32Array(image.data.buffer);
    for (let y = 0; y < height; y++) {
      for (let x = 0, row = z[y]; x < width; x++) {
        pixels[y * width + x] = row[x] >= 0 ? colours[Math.round(Math.min(1, row[x] / zmax) * SHADES)] : blank;
      }
    }
    Object.assign(this.#canvas, { width, height })
      .getContext("2d", { willReadFrequently: true })
      ?.putImageData(image, 0, 0);
    this.#cover.style.inset = `${margin.t}px ${margin.r}px ${margin.b}px ${margin.l}px`;
    this.#drawAfter(patience);
    this.#axisWaits = outdated && margin.b > 0;
    this.element.classList.toggle("kv-outdated", outdated);
    this.drawn?.();
  }
}
