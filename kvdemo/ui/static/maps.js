// A lane's two heatmaps. The positions on show are pooled to the plot's pixels, so zooming reaches single tokens.

import { percent, quoted, range, whole } from "./dom.js";
import { VIRIDIS, axis, plain, theme } from "./plot.js";

const MARGIN = { l: 36, r: 4, t: 2 };
// A mask's cell is its band's start plus the share of its entries that are held.
const [PLAIN, LATER, PACKED, TOP] = [0, 2, 4, 5];

/** Split the indices [first, stop) into at most `most` equal bins. */
function bins([first, stop], most) {
  const step = Math.max(1, Math.ceil((stop - first) / Math.max(1, most)));
  return { first, stop, step, count: Math.max(1, Math.ceil((stop - first) / step)), centre: first + (step - 1) / 2 };
}

const binStart = (centre, step) => Math.round(centre - (step - 1) / 2);
export const dragZooms = () => !matchMedia("(pointer: coarse)").matches; // a finger must scroll the page
const span = ([first, stop]) => [first - 0.5, stop - 0.5];
const columnsOf = (lane, view, width) => bins(view.positions ?? [0, lane.run.extent.positions], width - MARGIN.l - MARGIN.r);

/** The flat mask's rows for a layer and a head, either of which may be null for all. */
export function rowsOf(run, layer, head) {
  const pick = (chosen, count) => (chosen === null ? range(count) : [chosen]);
  return pick(layer, run.layers).flatMap((one) => pick(head, run.heads).map((other) => one * run.heads + other));
}

/** Among `rows` and positions [first, stop): the entries, those held, and those that left after the first pruning. */
export function tally({ held, kept, stride, seen }, context, rows, first, stop) {
  let now = 0;
  let later = 0;
  stop = Math.min(stop, seen);
  for (let index = 0; index < rows.length; index++) {
    for (let at = first, row = rows[index]; at < stop; at++) {
      const here = held[row * stride + at];
      now += here;
      later += (at < context ? kept[row * context + at] : 1) & (here ^ 1);
    }
  }
  return { all: rows.length * Math.max(0, stop - first), now, later };
}

function heatmap(z, columns, more) {
  return { type: "heatmap", z, x0: columns.centre, dx: columns.step, showscale: false, hoverinfo: "none", hoverongaps: false, ...more };
}

function frame(columns, yaxis, height, bottom) {
  const xaxis = axis(bottom ? "position" : "", { range: span([columns.first, columns.stop]), showgrid: false, showticklabels: bottom, tickformat: ",d" });
  const dragmode = dragZooms() && "zoom";
  return { height, margin: { ...MARGIN, b: bottom ? 32 : 4 }, xaxis, yaxis: { ...yaxis, showgrid: false, tickformat: "d" }, dragmode };
}

const everyWhole = (count) => (count < 8 ? { dtick: Math.ceil(count / 4) } : {});

export function maskFigure(lane, view, width) {
  const { run, mask } = lane;
  const columns = columnsOf(lane, view, width);
  const packed = lane.packedBefore(mask.seen);
  const stop = Math.min(columns.stop, mask.seen);
  const z = range(run.layers).map((layer) => {
    const rows = rowsOf(run, layer, view.head);
    const cells = new Float32Array(columns.count).fill(NaN);
    for (let column = 0, first = columns.first; first < stop; column++, first += columns.step) {
      const { all, now, later } = tally(mask, run.context, rows, first, Math.min(stop, first + columns.step));
      cells[column] = now / all + (2 * later > all - now ? LATER : first < packed ? PACKED : PLAIN);
    }
    return cells;
  });
  const colours = theme();
  const stops = [colours.pruned, colours.kept, colours.later, colours.kept, colours.pruned, colours.packed];
  const colorscale = stops.map((colour, at) => [at / TOP, colour]);
  const yaxis = axis("layer", { range: span([0, run.layers]).reverse(), fixedrange: true, ...everyWhole(run.layers) });
  return { data: [heatmap(z, columns, { colorscale, zmin: 0, zmax: TOP })], layout: frame(columns, yaxis, 112, false) };
}

export function maskTip(lane, view, { x, y, data }) {
  const first = binStart(x, data.dx);
  const { mask, run } = lane;
  const { all, now, later } = tally(mask, run.context, rowsOf(run, y, view.head), first, first + data.dx);
  const quantised = now && first < lane.packedBefore(mask.seen) ? `, at ${lane.bits} bits` : "";
  const state = all === 1 ? (now ? "kept" : later ? "pruned later" : "pruned") : `${now} of ${all} entries kept${later ? `, ${later} pruned later` : ""}`;
  return [place(lane, first, Math.min(first + data.dx, mask.seen)), `Layer ${y}: ${state}${quantised}`];
}

function place(lane, first, stop) {
  const text = range(Math.min(stop - first, 12)).map((at) => lane.label(first + at)).join("");
  const where = stop - first > 1 ? `Positions ${whole(first)} to ${whole(stop - 1)}` : `Position ${whole(first)}`;
  return `${where}: ${quoted(text + (stop - first > 12 ? "…" : ""))}`;
}

/** `rows` holds a byte per position for each new token: 0 is pruned, and 1 to 255 a log scale. Bins show their peak. */
export function attentionFigure(lane, view, rows, width) {
  if (!rows[0]) return null;
  const columns = columnsOf(lane, view, width);
  const lines = bins(view.steps ?? [0, Math.max(4, lane.run.extent.steps)], 110);
  const z = range(lines.count).map((line) => {
    const peaks = new Float32Array(columns.count).fill(NaN);
    const first = lines.first + line * lines.step;
    for (let step = first; step < Math.min(first + lines.step, rows.length); step++) {
      const stop = Math.min(columns.stop, lane.run.pieces.length + step);
      for (let at = columns.first; at < stop; at++) {
        const column = ((at - columns.first) / columns.step) | 0;
        if (!(rows[step][at] < peaks[column])) peaks[column] = rows[step][at];
      }
    }
    return peaks;
  });
  const { pruned } = theme();
  const colorscale = [[0, pruned], [0.5 / 255, pruned], ...VIRIDIS.map((colour, at) => [(1 + (254 * at) / (VIRIDIS.length - 1)) / 255, colour])];
  // New tokens are counted from 1, as in "departs at token 1".
  const yaxis = axis("new token", { range: span([lines.first + 1, lines.stop + 1]).reverse(), ...everyWhole(lines.stop - lines.first) });
  const data = [heatmap(z, columns, { y0: lines.centre + 1, dy: lines.step, colorscale, zmin: 0, zmax: 255 })];
  return { data, layout: frame(columns, yaxis, 146, true) };
}

export const weightOf = (code, decades) => (code ? 10 ** (((code - 255) * decades) / 254) : 0);

export function attentionTip(lane, { x, y, z, data }) {
  const [first, step] = [binStart(x, data.dx), binStart(y, data.dy)];
  const writer = data.dy > 1 ? `New tokens ${step} to ${step + data.dy - 1}` : `New token ${step}, ${quoted(lane.tokens[step - 1].label)}`;
  const weight = z > 1 ? `${(100 * weightOf(z, lane.run.drawing.decades)).toPrecision(2)}%` : `under ${percent(weightOf(1, lane.run.drawing.decades), 4)}`;
  const amount = z ? `${data.dx * data.dy > 1 ? "at most " : ""}${weight} of its attention` : "pruned";
  return [place(lane, first, Math.min(first + data.dx, lane.seen)), `${writer}: ${amount}`];
}

/** Every lane's two maps in one figure, with a legend, for saving. */
export function sheet(run, view, rowsOfLane, titleOf) {
  const count = run.lanes.length;
  const layout = { width: 140 + 400 * count, height: 520, margin: { l: 50, r: 90, t: 40, b: 80 }, annotations: [], legend: { orientation: "h", y: -0.13 } };
  const data = [];
  run.lanes.forEach((lane, column) => {
    const domain = [(column + 0.06) / count, (column + 0.96) / count];
    layout.annotations.push({ text: plain(titleOf(lane)), x: domain[0], y: 1, xref: "paper", yref: "paper", xanchor: "left", yanchor: "bottom", showarrow: false });
    [maskFigure(lane, view, 760), attentionFigure(lane, view, rowsOfLane(lane), 760)].forEach((figure, lower) => {
      if (!figure) return;
      const id = data.length ? data.length + 1 : "";
      layout[`xaxis${id}`] = { ...figure.layout.xaxis, domain, anchor: `y${id}`, showticklabels: true };
      layout[`yaxis${id}`] = { ...figure.layout.yaxis, domain: lower ? [0, 0.47] : [0.55, 1], anchor: `x${id}`, ...(column && { title: {} }) };
      const ticks = { tickvals: [1, 128, 255], ticktext: [1, 128, 255].map((code) => weightOf(code, run.drawing.decades).toExponential(0)) };
      const colorbar = { title: { text: "attention" }, len: 0.5, y: 0.24, thickness: 10, ...ticks };
      data.push({ ...figure.data[0], xaxis: `x${id}`, yaxis: `y${id}`, showscale: Boolean(lower) && !column, colorbar });
    });
  });
  const keys = KEYS.map(([key, name]) => ({ x: [null], y: [null], name, mode: "markers", marker: { color: theme()[key], symbol: "square", size: 12 } }));
  return { data: [...data, ...keys], layout };
}

export const KEYS = [["kept", "kept"], ["pruned", "pruned"], ["later", "pruned later"], ["packed", "quantised"]];
