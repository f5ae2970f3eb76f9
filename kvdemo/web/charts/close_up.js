// The figures of an enlarged lane.

import { visible } from "../lib/format.js";
import { range } from "../lib/numbers.js";
import { attentionFigure } from "./maps.js";
import { axis, plain, ramp, theme } from "./plot.js";

const ROW = 17; // pixels
const WORDS = 84; // pixels for the words along each axis; styles/close_up.css has the same

/** Attention with a word for each row and column.
 * @param {Column} column @param {Frame} frame @param {Span} positions @returns {Figure | null} */
export function closeUpFigure(column, frame, positions) {
  const { lane } = column;
  const count = lane.tokens.length;
  const view = { ...frame.view, positions, steps: /** @type {Span} */ ([0, count]) };
  const figure = attentionFigure(column, { ...frame, view }, { width: Infinity, height: Infinity });
  if (!figure) return null;
  const { xaxis, yaxis } = figure.layout;
  const tickvals = range(positions[1] - positions[0]).map((at) => positions[0] + at);
  const ticktext = tickvals.map((at) => plain(visible(lane.label(at)).slice(0, 14)));
  const layout = {
    height: 110 + ROW * Math.max(12, count),
    margin: { l: WORDS, r: 6, t: WORDS, b: 6 },
    xaxis: { ...xaxis, tickvals, ticktext, tickangle: -90, side: "top", ticks: "", tickfont: { size: 12 } },
    yaxis: { ...yaxis, showticklabels: true, tickfont: { size: 12 } },
    dragmode: false,
  };
  return { data: [{ ...figure.data[0], xgap: 1, ygap: 1 }], layout };
}

/** Only the words above a close-up, to stay in sight while its rows scroll. @param {Figure} closeUp @returns {Figure} */
export function wordsAbove({ layout: { xaxis, margin } }) {
  const data = [{ x: [xaxis.range[0]], y: [0], mode: "none", hoverinfo: "skip" }];
  const layout = { height: WORDS + 2, margin: { ...margin, b: 0 }, xaxis, yaxis: { visible: false }, dragmode: false };
  return { data, layout: { ...layout, minreducedheight: 2 } };
}

/** Layers by heads. @param {Column} column @param {number[][]} scores [layer with attention, head]
 * @param {boolean} kept whether they are shares kept, and not attention @param {Frame} frame @returns {Figure} */
export function headsFigure({ lane }, scores, kept, { view }) {
  const { count, attending } = lane.run.prompt.layers;
  const heads = scores[0].length;
  const z = range(heads).map((head) => range(count).map((layer) => scores[attending.indexOf(layer)]?.[head] ?? NaN));
  const colorscale = ramp(kept ? [theme().pruned, theme().kept] : theme().looks);
  const hovertemplate = `layer %{x}${heads > 1 ? ", head %{y}" : ""}: %{z:.0%}<extra></extra>`;
  const [top, bottom] = view.head === null || heads === 1 ? [0, heads - 1] : [view.head, view.head];
  const box = { type: "rect", y0: top - 0.5, y1: bottom + 0.5, line: { width: 2, color: theme().ink } };
  const layout = {
    height: 44 + Math.min(200, 22 * heads),
    margin: { l: 36, r: 4, t: 4, b: 36 },
    xaxis: axis("layer", { showgrid: false, tickformat: "d", ...(count < 8 && { dtick: 1 }) }),
    yaxis: axis("head", {
      autorange: "reversed",
      showgrid: false,
      showticklabels: heads > 1,
      dtick: Math.ceil(heads / 8),
    }),
    shapes: view.layer === null ? [] : [{ ...box, x0: view.layer - 0.5, x1: view.layer + 0.5 }],
    dragmode: false,
  };
  const trace = { type: "heatmap", z, zmin: 0, zmax: 1, colorscale, showscale: false, xgap: 1, ygap: 1, hovertemplate };
  return { data: [{ ...trace, hoverongaps: false }], layout };
}
