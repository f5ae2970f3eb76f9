// Each lane's memory against the tokens that it has written. Short answers have no need of it.

import { Plot, axis, lineOf, plain, theme } from "../charts/plot.js";
import { h, setText } from "../lib/dom.js";
import { bytes } from "../lib/format.js";
import { partNames } from "../runs/memory.js";
import { onShow } from "../state/derived.js";

const LONG = 64; // new tokens
const WHILE_WRITING = 3000; // milliseconds between redraws

export class MemoryChart {
  #heading = h("h2");
  /** @type {number | undefined} */
  #due;
  /** @type {Run | null} */
  #run = null;

  /** @param {Store} store */
  constructor(store) {
    this.plot = new Plot(({ height }) => figure(onShow(store), height), {
      name: "Memory as the answers grow",
      attributes: { id: "memory-chart" },
    });
    this.plot.resized = () => this.follow();
    this.element = h("section", { class: "kv-growth", hidden: true }, this.#heading, this.plot.element);
  }

  /** @param {Run} run */
  reserve(run) {
    this.element.hidden = run.limit < LONG || run.lanes[0].tokens[0]?.held === null;
    if (run.streaming && run !== this.#run) this.plot.render(null); // the last run's lines would stand for this one's
    this.#run = run;
    setText(this.#heading, headingOf(run));
  }

  /** It is seldom drawn while the answers grow, because Plotly's redraw costs more than all the maps' sketches. */
  follow() {
    if (this.#run?.streaming) this.#due ??= setTimeout(() => this.#draw(), WHILE_WRITING);
    else this.#draw();
  }

  #draw() {
    clearTimeout(this.#due);
    this.#due = undefined;
    if (!this.element.hidden) this.plot.draw();
  }
}

/** @param {Run} run */
function headingOf(run) {
  const { text, rest } = partNames(run.prompt.request);
  return `MB held in all: ${text}, ${rest}`;
}

/** @param {ReturnType<typeof onShow>} shown @param {number} height 0 for saving @returns {Figure | null} */
function figure(shown, height) {
  if (!shown || shown.run.limit < LONG) return null;
  const { text, rest } = partNames(shown.run.prompt.request);
  /** @param {TokenMessage} token */
  const parts = ({ held, text_bytes }) =>
    held && text_bytes != null ? `<br>${text}: ${bytes(text_bytes)}<br>${rest}: ${bytes(held - text_bytes)}` : "";
  const data = shown.columns.map(({ lane, name, index }) => ({
    name: plain(name),
    x0: 1,
    y: lane.tokens.map(({ held }) => (held ?? NaN) / 1e6),
    mode: "lines",
    line: { ...lineOf(index).line, color: theme().kept },
    text: lane.tokens.map(parts),
    hovertemplate: "%{y:.2f} MB after %{x} tokens%{text}",
  }));
  const layout = {
    height: height || 200,
    title: { text: height ? "" : headingOf(shown.run), font: { size: 13 }, x: 0.01 },
    margin: { l: 26, r: 4, t: height ? 4 : 30, b: 32 },
    xaxis: axis("tokens written", { range: [0, shown.run.limit], showgrid: false }),
    yaxis: axis("", { rangemode: "tozero", nticks: 4 }),
    legend: { font: { size: 10 }, x: 1.02, y: 1, maxheight: 110 },
    showlegend: true,
    dragmode: false,
  };
  return { data, layout };
}
