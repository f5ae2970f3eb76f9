// A lane's two heatmaps. The positions on show are pooled to the plot's pixels, so zooming reaches single tokens.

import { percent, quoted, whole } from "../lib/format.js";
import { range } from "../lib/numbers.js";
import { attentionOf } from "../runs/attention_slice.js";
import { NO_ATTENTION } from "../runs/layers.js";
import { tally } from "../runs/masks.js";
import { OUTSIDE, firstVisible, outsideWords, windowOf } from "../runs/windows.js";
import { VIRIDIS, axis, theme } from "./plot.js";

/** What every lane's maps share. @typedef {{view: MapView, extent: {steps: number, positions: number}, place: Place | null, settings: Settings}} Frame */

const HEIGHT = 158; // styles/board.css has the same
const MARGIN = { l: 38, r: 4, t: 24, b: 32 };
// A mask's cell is its band's start plus the share of its entries that are held. Above the bands are
// the cells that lie wholly outside their layer's window, and those of a layer that has no entries at all.
const [PLAIN, LATER, PACKED, OUT_OF_WINDOW, NO_ENTRIES] = [0, 2, 4, 6, 8];
const UNSEEN = 0.5; // an attention cell outside the window: between the codes for removed and for the least attention
/** The mask's colours in the theme, and their meanings. */
export const MASK_KEYS = /** @type {const} */ ([
  ["kept", "kept"],
  ["pruned", "removed"],
  ["later", "removed later"],
  ["packed", "in fewer bits"],
  ["outside", OUTSIDE],
  ["unattended", NO_ATTENTION],
]);

/** Split the indices of a span into at most `most` equal bins. @param {Span} span @param {number} most */
function bins([first, stop], most) {
  const step = Math.max(1, Math.ceil((stop - first) / Math.max(1, most)));
  return { first, stop, step, count: Math.max(1, Math.ceil((stop - first) / step)), centre: first + (step - 1) / 2 };
}
/** @typedef {ReturnType<typeof bins>} Bins */

/** @param {number} centre @param {number} step */
const binStart = (centre, step) => Math.round(centre - (step - 1) / 2);
export const dragZooms = () => !matchMedia("(pointer: coarse)").matches; // a finger must scroll the page
/** @param {number} first @param {number} stop */
const edges = (first, stop) => [first - 0.5, stop - 0.5];
/** @param {Frame} frame @param {number} width */
const positionBins = ({ view, extent }, width) =>
  bins(view.positions ?? [0, extent.positions], width - MARGIN.l - MARGIN.r);
/** @param {number} count */
const everyWhole = (count) => (count < 8 ? { dtick: Math.ceil(count / 4) } : {});
/** Held entries before this position are quantised. @param {Column} column @param {number} seen @param {Settings} settings */
function packedBefore({ lane: { start, run } }, seen, { group }) {
  return start.packed ? { all: seen, groups: seen - (seen % group), context: run.context }[start.packed.reach] : 0;
}
/** The attention that a byte stands for. @param {number} code @param {Settings} settings */
export const weightOf = (code, { decades }) => (code ? 10 ** (((code - 255) * decades) / 254) : 0);

/** @param {Float32Array[]} z @param {Bins} columns @param {object} more */
function heatmap(z, columns, more) {
  return {
    type: "heatmap",
    z,
    x0: columns.centre,
    dx: columns.step,
    showscale: false,
    hoverinfo: "none",
    hoverongaps: false,
    ...more,
  };
}

/** @param {string} title @param {Bins} columns @param {object} yaxis @param {Frame} frame */
function layout(title, columns, yaxis, { place }) {
  const shown = place && place.stop > columns.first && place.start < columns.stop;
  const [x0, x1] = shown ? edges(Math.max(place.start, columns.first), Math.min(place.stop, columns.stop)) : [];
  const { answer } = theme();
  const mark = {
    type: "rect",
    x0,
    x1,
    yref: "paper",
    y0: 1.02,
    y1: 1.05,
    fillcolor: answer,
    line: { color: answer, width: 1 },
  };
  return {
    title: { text: title, font: { size: 12, weight: 600 }, x: 0, y: 1, yanchor: "top", pad: { t: 4 } },
    height: HEIGHT,
    margin: { ...MARGIN },
    xaxis: axis("token's position in the text", {
      range: edges(columns.first, columns.stop),
      showgrid: false,
      tickformat: ",d",
    }),
    yaxis: { ...yaxis, showgrid: false, tickformat: "d" },
    shapes: shown ? [mark] : [],
    dragmode: dragZooms() && "zoom",
  };
}

/** @param {Column} column @param {Frame} frame @param {number} width @returns {Figure} */
export function maskFigure(column, frame, width) {
  const { mask } = column;
  const { layers } = column.lane.run.prompt;
  const columns = positionBins(frame, width);
  const packed = packedBefore(column, mask.seen, frame.settings);
  const stop = Math.min(columns.stop, mask.seen);
  const z = range(layers.count).map((layer) => {
    const rows = layers.rowsOf(layer, frame.view.head);
    const cells = new Float32Array(columns.count).fill(NaN);
    for (let cell = 0, first = columns.first; first < stop; cell++, first += columns.step) {
      const { all, now, later } = tally(mask, rows, first, Math.min(stop, first + columns.step));
      const band = 2 * later > all - now ? LATER : first < packed ? PACKED : PLAIN;
      cells[cell] = all ? band + now / all : rows.length ? OUT_OF_WINDOW : NO_ENTRIES;
    }
    return cells;
  });
  const stops = /** @type {const} */ (["pruned", "kept", "later", "kept", "pruned", "packed", "outside"]);
  const colorscale = stops.map((key, at) => [at / NO_ENTRIES, theme()[key]]);
  colorscale.push([1, theme().unattended]);
  const yaxis = axis("layer", {
    range: edges(0, layers.count).reverse(),
    fixedrange: true,
    ...everyWhole(layers.count),
  });
  const title = frame.view.head === null ? "What the cache keeps" : `What head ${frame.view.head} keeps`;
  return {
    data: [heatmap(z, columns, { colorscale, zmin: 0, zmax: NO_ENTRIES })],
    layout: layout(title, columns, yaxis, frame),
  };
}

/** @param {Column} column @param {Frame} frame @param {{x: number, y: number, data: any}} point */
export function maskTip(column, frame, { x, y, data }) {
  const first = binStart(x, data.dx);
  const { mask, lane } = column;
  const { layers, layer_heads } = lane.run.prompt;
  const [rows, where] = [
    layers.rowsOf(y, frame.view.head),
    positionsTip(lane, first, Math.min(first + data.dx, mask.seen)),
  ];
  if (!layer_heads[y]) return [where, `Layer ${y} has no attention, and so no entries to keep or remove`];
  if (!rows.length) return [where, `Layer ${y} has no head ${frame.view.head}`];
  const { all, now, later, outside } = tally(mask, rows, first, first + data.dx);
  const quantised =
    now && first < packedBefore(column, mask.seen, frame.settings) ? `, at ${lane.start.packed?.words}` : "";
  const single = now ? "kept" : later ? "removed later" : "removed";
  const state = all === 1 ? single : `${now} of ${all} entries kept${later ? `, ${later} removed later` : ""}`;
  const words = all ? `${state}${quantised}${outside ? `; ${outside} more ${OUTSIDE}` : ""}` : OUTSIDE;
  return [where, `Layer ${y}: ${words}`];
}

/** @param {Lane} lane @param {number} first @param {number} stop */
function positionsTip(lane, first, stop) {
  const labels = range(Math.min(stop - first, 12)).map((at) => lane.label(first + at));
  const where = stop - first > 1 ? `Positions ${whole(first)} to ${whole(stop - 1)}` : `Position ${whole(first)}`;
  return `${where}: ${quoted(labels.join("") + (stop - first > 12 ? "…" : ""))}`;
}

/** The earliest position that new token `step`, from 0, could attend to.
 * @param {Prompt} prompt @param {number | null} layer @param {number} step */
const firstSeenBy = (prompt, layer, step) => firstVisible(windowOf(prompt, layer), prompt.pieces.length + step - 1);

/** Each new token has a byte per position: 0 is removed, and 1 to 255 a log scale. Bins show their peak.
 * @param {Column} column @param {Frame} frame @param {number} width @returns {Figure | null} */
export function attentionFigure({ lane }, frame, width) {
  const { rows, layer, scope } = attentionOf(lane);
  if (!rows[0]) return null;
  const columns = positionBins(frame, width);
  const lines = bins(frame.view.steps ?? [0, Math.max(4, frame.extent.steps)], 100);
  const z = range(lines.count).map((line) => {
    const peaks = new Float32Array(columns.count).fill(NaN);
    const first = lines.first + line * lines.step;
    for (let step = first; step < Math.min(first + lines.step, rows.length); step++) {
      const [codes, stop] = [rows[step] ?? [], Math.min(columns.stop, lane.run.prompt.pieces.length + step)];
      for (let at = columns.first; at < stop; at++) {
        const cell = ((at - columns.first) / columns.step) | 0;
        if (!(codes[at] < peaks[cell])) peaks[cell] = codes[at];
      }
    }
    const unseen = first < rows.length ? firstSeenBy(lane.run.prompt, layer, first) : 0;
    const cells = unseen >= columns.stop ? columns.count : Math.floor((unseen - columns.first) / columns.step);
    return peaks.fill(UNSEEN, 0, Math.max(0, cells));
  });
  const { pruned, outside } = theme();
  const scale = VIRIDIS.map((colour, at) => [(1 + (254 * at) / (VIRIDIS.length - 1)) / 255, colour]);
  const colorscale = [[0, pruned], [UNSEEN / 255, outside], ...scale];
  // New tokens are counted from 1, as on the card.
  const yaxis = axis("answer's token", {
    range: edges(lines.first + 1, lines.stop + 1).reverse(),
    ...everyWhole(lines.stop - lines.first),
  });
  const data = [heatmap(z, columns, { y0: lines.centre + 1, dy: lines.step, colorscale, zmin: 0, zmax: 255 })];
  return { data, layout: layout(`Where the answer looks, ${scope}`, columns, yaxis, frame) };
}

/** @param {Column} column @param {Frame} frame @param {{x: number, y: number, z: number, data: any}} point */
export function attentionTip({ lane }, { settings }, { x, y, z, data }) {
  const [first, step] = [binStart(x, data.dx), binStart(y, data.dy)];
  const writer =
    data.dy > 1
      ? `New tokens ${step} to ${step + data.dy - 1}`
      : `New token ${step}, ${quoted(lane.tokens[step - 1]?.label ?? "")}`;
  const weight =
    z > 1 ? `${(100 * weightOf(z, settings)).toPrecision(2)}%` : `under ${percent(weightOf(1, settings), 4)}`;
  const { layer } = attentionOf(lane);
  const partlyOutside =
    first < firstSeenBy(lane.run.prompt, layer, Math.min(step + data.dy - 1, lane.tokens.length) - 1);
  const none = z === UNSEEN ? outsideWords(layer) : partlyOutside ? `removed, or ${outsideWords(layer)}` : "removed";
  const amount = z >= 1 ? `${data.dx * data.dy > 1 ? "at most " : ""}${weight} of its attention` : none;
  return [positionsTip(lane, first, Math.min(first + data.dx, lane.seen)), `${writer}: ${amount}`];
}
