// Plotly figures that follow their box's width and the page's theme.

import { download, h } from "../lib/dom.js";

// Okabe and Ito's colours, which stay apart under every common kind of colour blindness.
export const SERIES = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"];
export const VIRIDIS = ["#440154", "#3b528b", "#21918c", "#5ec962", "#fde725"];
const BOTH_THEMES = { later: "#e69f00", packed: "#cc79a7", answer: "#d55e00" };
const THEMES = {
  light: {
    paper: "#ffffff",
    ink: "#1f2937",
    grid: "#e5e7eb",
    kept: "#0072b2",
    pruned: "#dfe2e7",
    outside: "#faf0c0",
    unattended: "#b5e0cb",
    ...BOTH_THEMES,
  },
  dark: {
    paper: "#16181d",
    ink: "#e5e7eb",
    grid: "#33373f",
    kept: "#56b4e9",
    pruned: "#484d57",
    outside: "#35300f",
    unattended: "#1d4a39",
    ...BOTH_THEMES,
  },
};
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

/** Plotly reads labels as a subset of HTML. @param {string} text */
export const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

/** @param {string[]} colours */
export const spread = (colours) => colours.map((colour, at) => [at / (colours.length - 1), colour]);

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
    colorway: SERIES,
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
export const namedPlots = () => [...live].filter((plot) => plot.name && plot.figure(600));

/** @typedef {{name?: string, events?: Record<string, (event: any) => void>, attributes?: import("../lib/dom.js").Attributes}} PlotSettings */

export class Plot {
  width = 0;
  #listening = false;

  /** `events` maps Plotly's event names to handlers. @param {(width: number) => Figure | null} figure @param {PlotSettings} settings */
  constructor(figure, { name, events = {}, attributes } = {}) {
    this.figure = figure;
    this.name = name;
    this.events = events;
    this.element = h("div", { class: "kv-plot", role: "img", "aria-label": name, ...attributes });
    this.watcher = new ResizeObserver(([{ contentRect }]) => {
      if (this.width === Math.floor(contentRect.width)) return;
      this.width = Math.floor(contentRect.width);
      this.resized();
    });
    this.watcher.observe(this.element);
    live.add(this);
  }

  resized() {
    this.draw();
  }

  /** One that is hidden is drawn when it gets a width. */
  draw() {
    if (this.width) this.render(this.figure(this.width));
  }

  /** @param {Figure | null} figure */
  render(figure) {
    this.element.classList.toggle("kv-blank", !figure);
    if (!figure) return;
    Plotly.react(this.element, figure.data, themed({ ...figure.layout, width: this.width }), CONFIG);
    if (this.#listening) return;
    for (const [name, handler] of Object.entries(this.events)) /** @type {any} */ (this.element).on(name, handler);
    this.#listening = true;
  }

  dispose() {
    this.width = 0;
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
