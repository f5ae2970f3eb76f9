// A lane's two heatmaps. The positions on show are pooled to the plot's pixels, so zooming reaches single tokens.

import { percent, quoted, visible, whole } from "../lib/format.js";
import { least, range } from "../lib/numbers.js";
import { attentionOf } from "../runs/attention.js";
import { UNROUNDED, bitsInWords, bitsOf, heldBits, sidesAt } from "../runs/bits.js";
import { tally } from "../runs/masks.js";
import { OUTSIDE, firstVisible, outsideWords, windowOf } from "../runs/windows.js";
import { axis, plain, ramp, theme } from "./plot.js";

export const MOST_ERROR = 0.2; // where the scale of an entry's error ends
const SIDE = 3; // pixels beside a map; styles/board.css has the same
const AXIS = 16; // and under the attention
const LEAST_ROW = 9; // pixels, for a row to have a label
const FEWEST_ROWS = 12;

/** Split the indices of a span into at most `most` equal bins. @param {Span} span @param {number} most */
function bins([first, stop], most) {
  const step = Math.max(1, Math.ceil((stop - first) / Math.max(1, most)));
  return { first, stop, step, count: Math.max(1, Math.ceil((stop - first) / step)), centre: first + (step - 1) / 2 };
}
/** @typedef {ReturnType<typeof bins>} Bins */

/** The first position and row in a cell that Plotly reports. @param {{x: number, y: number, data: any}} point */
export function cellOf({ x, y, data }) {
  return { position: Math.round(x - (data.dx - 1) / 2), row: Math.round(y - ((data.dy ?? 1) - 1) / 2) };
}
export const dragZooms = () => !matchMedia("(pointer: coarse)").matches; // a finger must scroll the page
/** @param {number} first @param {number} stop */
const edges = (first, stop) => [first - 0.5, stop - 0.5];

/** Where positions must share a cell, it is `thickness` pixels wide. @param {Frame} frame @param {Box} box */
function positionBins({ view, positions }, { width }, thickness = 1) {
  const [span, room] = [view.positions ?? /** @type {Span} */ ([0, positions]), width - 2 * SIDE];
  return bins(span, span[1] - span[0] > room ? room / thickness : room);
}

/** @param {Column} column @param {Frame} frame @param {Box} box */
function rowBins({ lane, streaming }, { view }, { height }) {
  const written = streaming ? 8 * Math.ceil(lane.tokens.length / 8) : lane.tokens.length;
  const [span, room] = [view.steps ?? /** @type {Span} */ ([0, Math.max(FEWEST_ROWS, written)]), height - AXIS];
  return bins(span, Math.floor(room / (LEAST_ROW * (span[1] - span[0]) > room ? 1.5 * LEAST_ROW : LEAST_ROW)));
}

/** A new token as a label. Each model has its own long name for the one that ends a reply. @param {Lane} lane @param {number} step */
export const wordOf = ({ tokens, result }, step) =>
  result?.finish === "eos" && step === tokens.length - 1 ? "(end)" : tokens[step].labels;

/** Each row's token. Of several that share a row, the longest stands for all.
 * @param {Column} column @param {Frame} frame @param {Box} box */
export function rowLabels(column, frame, box) {
  const { first, step, count } = rowBins(column, frame, box);
  return range(count).map((line) => {
    const row = first + line * step;
    const labels = column.lane.tokens.slice(row, row + step).map((_, at) => wordOf(column.lane, row + at));
    return { row, text: visible(least(labels, (label) => -label.length) ?? "") };
  });
}

/** @param {Float32Array[]} z @param {Bins} columns @param {object} trace @param {object} yaxis @param {Box} box @param {number} below */
function figure(z, columns, trace, yaxis, { height }, below) {
  const cells = { type: "heatmap", z, x0: columns.centre, dx: columns.step, zmin: 0 };
  const across = edges(columns.first, columns.first + columns.step * columns.count);
  const layout = {
    height,
    margin: { l: SIDE, r: SIDE, t: 0, b: below },
    xaxis: axis("", { range: across, showgrid: false, tickformat: ",d", nticks: 5, ticks: "", tickfont: { size: 10 } }),
    yaxis: axis("", { showgrid: false, showticklabels: false, ticks: "", tickformat: "d", ...yaxis }),
    dragmode: dragZooms() && "zoom",
  };
  return { data: [{ ...cells, showscale: false, hoverinfo: "none", hoverongaps: false, ...trace }], layout };
}

/** For a lane that removes nothing but changes its entries: their errors [layer with attention, context]. @param {Column} column */
const errorsOf = ({ lane, mask, previewed }) =>
  lane.start.error && previewed === null && !mask.removed ? Uint8Array.fromBase64(lane.start.error) : null;

/** @typedef {"kept" | "bits" | "errors"} MaskKind */

/** What a lane's mask can show, with the one for its card first. @param {Column} column @returns {MaskKind[]} */
export function maskKinds({ lane: { start }, mask, previewed }) {
  const changed = start.error && previewed === null && !mask.removed;
  if (start.entry_bits) return changed ? ["bits", "errors"] : ["bits"];
  return [changed ? "errors" : "kept"];
}

/** @param {Column} column @param {Frame} frame @param {MaskKind} kind */
export function maskTitle(column, { view }, kind = maskKinds(column)[0]) {
  if (kind === "errors") return column.lane.start.bits ? "Rounding error" : "Change to each entry";
  const bits = bitsOf(column);
  if (view.head === null) return `Kept in ${bits ? bitsInWords(bits) : "the cache"}`;
  return `Kept in head ${view.head}${bits ? `, by bits` : ""}`;
}

/** @param {MaskKind} kind */
function scaleOf(kind) {
  const { pruned, kept, errors, bits } = theme();
  if (kind === "errors") return { colorscale: ramp(errors), zmax: MOST_ERROR };
  if (kind === "kept") return { colorscale: ramp([pruned, kept]), zmax: 1 };
  const doubling = [...bits, kept].map((colour, at) => [2 ** at / UNROUNDED, colour]);
  return { colorscale: [[0, pruned], ...doubling], zmax: UNROUNDED };
}

/**
 * A cell is the share of its entries that is held, their mean bits with 0 for a removed one, or their mean error.
 * One that no cache has is blank.
 * @param {Column} column @param {Frame} frame @param {Box} box @param {MaskKind} kind @returns {Figure}
 */
export function maskFigure(column, frame, box, kind = maskKinds(column)[0]) {
  const { mask } = column;
  const { layers } = column.lane.run.prompt;
  const [errors, bits] = [kind === "errors" && errorsOf(column), kind === "bits" && bitsOf(column)];
  const columns = positionBins(frame, box);
  const stop = Math.min(columns.stop, errors ? mask.context : mask.seen);
  const z = range(layers.count).map((layer) => {
    const rows = layers.rowsOf(layer, frame.view.head);
    const cells = new Float32Array(columns.count).fill(NaN);
    for (let cell = 0, first = columns.first; first < stop; cell++, first += columns.step) {
      const end = Math.min(stop, first + columns.step);
      const { all, now } = tally(mask, rows, first, end);
      if (!all) continue;
      if (errors) cells[cell] = meanError(errors, layers.attending.indexOf(layer), mask.context, first, end);
      else cells[cell] = (bits ? heldBits(mask, bits, rows, first, end) : now) / all;
    }
    return cells;
  });
  return figure(z, columns, scaleOf(kind), { range: edges(0, layers.count).reverse(), fixedrange: true }, box, 0);
}

/** @param {Uint8Array} errors @param {number} layer @param {number} context @param {number} first @param {number} stop */
function meanError(errors, layer, context, first, stop) {
  let sum = 0;
  for (let at = first; at < stop; at++) sum += errors[layer * context + at];
  return sum / (stop - first) / 255;
}

/** @param {Column} column @param {Frame} frame @param {{x: number, y: number, z: number, data: any}} point */
export function maskTip(column, frame, point) {
  const [{ position, row }, { mask, lane }] = [cellOf(point), column];
  const { layers } = lane.run.prompt;
  const [heads, stop] = [layers.rowsOf(row, frame.view.head), Math.min(position + point.data.dx, mask.seen)];
  const [{ all, now, later, outside }, bits] = [tally(mask, heads, position, stop), bitsOf(column)];
  const single = now ? "kept" : later ? "removed later" : "removed";
  const state = [
    all === 1 ? single : `${now} of ${all} entries kept`,
    bits && now > 0 && ` in ${bitsTip(bits, heldBits(mask, bits, heads, position, stop) / now, position)}`,
    all > 1 && later > 0 && `, ${later} removed later`,
    outside > 0 && `; ${outside} more ${OUTSIDE}`,
  ];
  const errors = position < mask.context && errorsOf(column);
  const error =
    errors && meanError(errors, layers.attending.indexOf(row), mask.context, position, Math.min(stop, mask.context));
  return [
    positionsTip(lane, position, stop),
    `Layer ${row}: ${state.filter(Boolean).join("")}`,
    ...(typeof error === "number" ? [`${percent(error, 1)} off the full cache's entries`] : []),
  ];
}

/** @param {import("../runs/bits.js").Bits} bits @param {number} mean of a cell's entries @param {number} position */
function bitsTip(bits, mean, position) {
  if (bits.averaged) return `${bitsInWords(bits)}, the mean of the whole preview`;
  const [keys, values] = sidesAt(bits, position);
  if (keys !== values && mean === (keys + values) / 2) return `${keys}-bit keys and ${values}-bit values`;
  return Number.isInteger(mean) ? `${mean} bits` : `${mean.toFixed(1)} bits on average`;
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

/** Each new token has a byte per position, in which 0 is an entry that is not held. A cell shows its highest.
 * @param {Column} column @param {Frame} frame @param {Box} box @returns {Figure | null} */
export function attentionFigure(column, frame, box) {
  const { prompt } = column.lane.run;
  const { rows, layer } = attentionOf(column.lane, frame.view, frame.settings);
  if (!rows.length) return null;
  const [columns, lines] = [positionBins(frame, box, 2), rowBins(column, frame, box)];
  const z = range(lines.count).map((line) => {
    const peaks = new Float32Array(columns.count).fill(NaN);
    const first = lines.first + line * lines.step;
    for (let step = first; step < Math.min(first + lines.step, rows.length); step++) {
      const [codes, stop] = [rows[step], Math.min(columns.stop, prompt.pieces.length + step)];
      for (let at = Math.max(columns.first, firstSeenBy(prompt, layer, step)); at < stop; at++) {
        const cell = ((at - columns.first) / columns.step) | 0;
        if (!(codes[at] < peaks[cell])) peaks[cell] = codes[at];
      }
    }
    return peaks;
  });
  const { pruned, looks } = theme();
  const colorscale = [[0, pruned], ...ramp(looks).map(([stop, colour]) => [(1 + 254 * stop) / 255, colour])];
  const labels = rowLabels(column, frame, box);
  const yaxis = {
    range: edges(lines.first, lines.first + lines.step * lines.count).reverse(),
    tickvals: labels.map(({ row }) => row + (lines.step - 1) / 2),
    ticktext: labels.map(({ text }) => plain(text.slice(0, 14))),
  };
  return figure(z, columns, { y0: lines.centre, dy: lines.step, colorscale, zmax: 255 }, yaxis, box, AXIS);
}

/** @param {Column} column @param {Frame} frame @param {{x: number, y: number, z: number, data: any}} point */
export function attentionTip({ lane }, { view, settings }, point) {
  const [{ position, row }, { z, data }] = [cellOf(point), point];
  const { layer, weightOf, scope } = attentionOf(lane, view, settings);
  const writer = quoted(
    lane.tokens
      .slice(row, row + data.dy)
      .map((token) => token.labels)
      .join(""),
  );
  const partlyOutside = position < firstSeenBy(lane.run.prompt, layer, row + data.dy - 1);
  const none = partlyOutside ? `removed, or ${outsideWords(layer)}` : "removed";
  const amount = z ? `${+(100 * weightOf(z)).toPrecision(2)}% in ${scope}` : none;
  return [positionsTip(lane, position, Math.min(position + data.dx, lane.seen)), `${writer}: ${amount}`];
}
