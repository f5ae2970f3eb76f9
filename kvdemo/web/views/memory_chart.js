// Each lane's memory against the tokens that it has written. Short answers have no need of it.

import { Plot, axis, lineOf, plain, theme } from "../charts/plot.js";
import { h } from "../lib/dom.js";
import { onShow } from "../state/derived.js";

const LONG = 64; // new tokens

export class MemoryChart {
  /** @param {Store} store */
  constructor(store) {
    this.plot = new Plot(({ height }) => figure(onShow(store), height), {
      name: "Memory as the answers grow",
      attributes: { id: "memory-chart" },
    });
    this.element = h(
      "section",
      { class: "kv-growth", hidden: true },
      h("h2", {}, "Memory held, MB"),
      this.plot.element,
    );
  }

  /** @param {Run} run */
  reserve(run) {
    this.element.hidden = run.limit < LONG || run.lanes[0].tokens[0]?.held === null;
  }

  draw() {
    if (!this.element.hidden) this.plot.draw();
  }
}

/** @param {ReturnType<typeof onShow>} shown @param {number} height @returns {Figure | null} */
function figure(shown, height) {
  if (!shown || shown.run.limit < LONG) return null;
  const data = shown.columns.map(({ lane, name, index }) => ({
    name: plain(name),
    x0: 1,
    y: lane.tokens.map(({ held }) => (held ?? NaN) / 1e6),
    mode: "lines",
    line: { ...lineOf(index).line, color: theme().kept },
    hovertemplate: "%{y:.2f} MB after %{x}",
  }));
  const layout = {
    height: height || 200,
    margin: { l: 26, r: 4, t: 4, b: 32 },
    xaxis: axis("tokens written", { range: [0, shown.run.limit], showgrid: false }),
    yaxis: axis("", { rangemode: "tozero", nticks: 4 }),
    legend: { font: { size: 10 }, x: 1.02, y: 1, maxheight: 110 },
    showlegend: true,
    dragmode: false,
  };
  return { data, layout };
}
