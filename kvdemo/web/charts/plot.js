// Plotly figures that follow their box's width and the page's theme.

import { download, h } from "../lib/dom.js";

// Each colour has one meaning, and none is the only sign of it. styles/base.css has the same.
const THEMES = {
  light: {
    paper: "#ffffff",
    ink: "#1b2230",
    grid: "#e5e7eb",
    kept: "#3b78dc",
    pruned: "#e6e8ec",
    looks: ["#fffaf3", "#fdc689", "#f68a33", "#d14e05", "#7a2604"],
    errors: ["#f8f5fd", "#b9a2e8", "#45208f"],
    bits: ["#bfe6e0", "#8fd6cd", "#35aaa8", "#0a5f6b"],
    holds: "#0b7a55",
  },
  dark: {
    paper: "#181b21",
    ink: "#e5e7eb",
    grid: "#33373f",
    kept: "#5f9bf5",
    pruned: "#343943",
    looks: ["#1f1710", "#7c3a0c", "#d3681a", "#fca44a", "#ffe9c7"],
    errors: ["#1d1830", "#6a4bb8", "#e2d6ff"],
    bits: ["#274f52", "#23706f", "#2fb0aa", "#a9f0e6"],
    holds: "#3ecf9a",
  },
};
const DASHES = ["solid", "dash", "dot", "dashdot", "longdash"];
const SHAPES = ["circle", "square", "diamond", "triangle-up", "star"];
const CONFIG = {
  displayModeBar: false,
  doubleClick: false,
  showTips: false,
  showAxisDragHandles: false,
  typesetMath: false,
};

export const theme = () => THEMES[document.body.classList.contains("dark") ? "dark" : "light"];

/** Red, green and blue. @param {string} colour */
export const channels = (colour) => [1, 3, 5].map((at) => parseInt(colour.slice(at, at + 2), 16));

const NOT_IN_XML = /[\p{Cc}\p{Cs}\ufffe\uffff]/gu; // with one of these, no figure could be saved

/** Plotly reads labels as a subset of HTML. @param {string} text */
export const plain = (text) =>
  text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;").replace(NOT_IN_XML, "\ufffd");

/** @param {string[]} colours @returns {[number, string][]} */
export const ramp = (colours) => colours.map((colour, at) => [at / (colours.length - 1), colour]);

/** Colours are taken, so lines differ by their dashes and their markers. @param {number} index */
export const lineOf = (index) => ({
  line: { color: theme().ink, width: 1.6, dash: DASHES[index % DASHES.length] },
  symbol: SHAPES[index % SHAPES.length],
});

/** @param {string} title @param {object} more */
export function axis(title, more = {}) {
  const { grid } = theme();
  return { title: { text: title, standoff: 6 }, gridcolor: grid, linecolor: grid, zeroline: false, ...more };
}

/** @param {object} layout */
function themed(layout) {
  const { paper, ink } = theme();
  return {
    paper_bgcolor: paper,
    plot_bgcolor: paper,
    font: { color: ink, size: 11, family: "system-ui, sans-serif" },
    ...layout,
  };
}

/** The layout of a small chart with a title. @param {string} title @param {object} xaxis @param {object} yaxis @param {object} more */
export function chart(title, xaxis, yaxis, more = {}) {
  return {
    title: { text: title, font: { size: 13 }, x: 0.01, y: 0.98, yanchor: "top" },
    height: 320,
    margin: { l: 56, r: 12, t: 30, b: 40 },
    xaxis,
    yaxis,
    hovermode: "closest",
    dragmode: false,
    legend: { orientation: "h", y: -0.24 },
    ...more,
  };
}

/** @param {() => void} action */
export function onTheme(action) {
  let shown = theme();
  const watcher = new MutationObserver(() => {
    if (shown === theme()) return;
    shown = theme();
    action();
  });
  watcher.observe(document.body, { attributeFilter: ["class"] });
}

/** @type {Set<Plot>} */
const live = new Set();
onTheme(() => live.forEach((plot) => plot.draw()));

/** The plots that have a name and something to show. */
export const namedPlots = () => [...live].filter((plot) => plot.name && plot.figure({ width: 600, height: 0 }));

/** @typedef {{name?: string, events?: Record<string, (event: any) => void>, attributes?: import("../lib/dom.js").Attributes, drawn?: () => void}} PlotSettings */

export class Plot {
  /** @type {Box} */
  box = { width: 0, height: 0 };
  #listening = false;
  #height = 0;

  /** `events` maps Plotly's event names to handlers. @param {(box: Box) => Figure | null} figure @param {PlotSettings} settings */
  constructor(figure, { name, events = {}, attributes, drawn } = {}) {
    this.figure = figure;
    this.name = name;
    this.events = events;
    this.drawn = drawn;
    this.element = h("div", { class: "kv-plot", role: "img", "aria-label": name, ...attributes });
    this.watcher = new ResizeObserver(([{ contentRect }]) => {
      const [before, box] = [
        this.box,
        { width: Math.floor(contentRect.width), height: Math.floor(contentRect.height) },
      ];
      this.box = box;
      // A figure that sets its own height has just changed it.
      if (box.width !== before.width || (box.height !== before.height && box.height !== this.#height)) this.resized();
    });
    this.watcher.observe(this.element);
    live.add(this);
  }

  resized() {
    this.draw();
  }

  /** One that is hidden is drawn when it gets a width. */
  draw() {
    if (this.box.width) this.render(this.figure(this.box));
  }

  /** @param {Figure | null} figure */
  render(figure) {
    this.element.classList.toggle("kv-blank", !figure);
    if (!figure) return;
    this.#height = figure.layout.height;
    Plotly.react(this.element, figure.data, themed({ ...figure.layout, width: this.box.width }), CONFIG);
    this.drawn?.();
    if (this.#listening) return;
    for (const [name, handler] of Object.entries(this.events)) /** @type {any} */ (this.element).on(name, handler);
    this.#listening = true;
  }

  dispose() {
    this.box = { width: 0, height: 0 };
    live.delete(this);
    this.watcher.disconnect();
    Plotly.purge(this.element);
  }
}

/** @param {Figure} figure @param {string} name @param {"png" | "svg"} format */
export async function saveFigure({ data, layout }, name, format) {
  const { width = 720, height } = layout;
  const options = { format, width, height, scale: format === "png" ? 2 : 1 };
  const image = await Plotly.toImage({ data, layout: themed(layout), config: CONFIG }, options);
  download(`kvdemo-${name.toLowerCase().replace(/\W+/g, "-")}.${format}`, await (await fetch(image)).blob());
}
