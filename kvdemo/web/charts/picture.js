// A lane's picture twice: with the removed patches veiled, and lit by one new token's attention.

import { fill, h } from "../lib/dom.js";
import { percent, quoted } from "../lib/format.js";
import { range, total } from "../lib/numbers.js";
import { attentionOf } from "../runs/attention.js";
import { asCompressed, tally } from "../runs/masks.js";
import { outsideWords } from "../runs/windows.js";
import { wordOf } from "./maps.js";
import { channels, theme } from "./plot.js";

/** @param {HTMLElement} element @param {Column} column @param {number} token @param {Frame} frame */
export function drawPicture(element, column, token, frame) {
  const figures = overlaysOf(column, token, frame).map(({ uri, canvas, caption, onGrid }) =>
    h(
      "figure",
      {},
      h("div", {}, h("img", { src: uri, alt: caption }), canvas),
      h("figcaption", {}, caption, !onGrid && " (the line has its tokens in order)"),
    ),
  );
  if (figures.length || element.firstChild) fill(element, figures);
}

/** Each has a canvas with a pixel for each patch, to lay over the picture. There are none without a picture.
 * @param {Column} column @param {number} token @param {Frame} frame */
export function overlaysOf(column, token, { view, settings }) {
  const { lane } = column;
  const { picture } = lane.run.prompt;
  if (!picture) return [];
  const side = Math.ceil(Math.sqrt(picture.positions.length));
  const { positions, uri, grid = [side, side] } = picture;
  // Tokens that form no one grid cannot be laid over the picture, so they stand in a line under it.
  const [height, width] = grid ?? [1, positions.length];

  /** @param {string} caption @param {(position: number) => number[]} colourAt */
  function overlay(caption, colourAt) {
    const canvas = h("canvas", { width, height, class: !grid && "kv-token-line" });
    const pixels = range(width * height).flatMap((at) =>
      at < positions.length ? colourAt(positions[at]) : [0, 0, 0, 0],
    );
    canvas.getContext("2d")?.putImageData(new ImageData(new Uint8ClampedArray(pixels), width), 0, 0);
    return { uri, canvas, caption, onGrid: Boolean(grid) };
  }

  // A preview knows only what the compression keeps, so that comes first. Some strategies remove more as they write.
  const rows = lane.run.prompt.layers.rowsOf(view.layer, view.head);
  const { mask } = column;
  const [first, now] = [asCompressed(mask), mask].map((one) => shareKept(one, rows, positions));
  /** @param {number} at */
  const veil = (at) => {
    const { all, now } = tally(mask, rows, at, at + 1);
    return all ? [...channels(theme().pruned), 245 * (1 - now / all)] : [...channels(theme().paper), 255];
  };
  const outside = outsideWords(view.layer);
  const later = now === first ? "" : `, later ${now ?? outside}`;
  const figures = [overlay(first ? `Patches kept: ${first}${later}` : `The patches lie ${outside}`, veil)];

  const { rows: attention, weightOf } = attentionOf(lane, view, settings);
  const step = Math.min(token, attention.length - 1);
  const codes = column.exact && attention[step];
  if (codes) {
    /** @param {number} at */
    const weightAt = (at) => weightOf(codes[at]);
    const peak = Math.max(1e-30, ...positions.map(weightAt));
    figures.push(
      overlay(`Where ${quoted(wordOf(lane, step))} looks`, (at) => [
        ...channels(theme().looks[2]),
        235 * (weightAt(at) / peak),
      ]),
    );
  }
  return figures;
}

/** Of the patches' entries within their layer's window; null if there are none.
 * @param {Mask} mask @param {number[]} rows @param {number[]} positions */
function shareKept(mask, rows, positions) {
  const counts = positions.map((at) => tally(mask, rows, at, at + 1));
  const all = total(counts.map((count) => count.all));
  return all ? percent(total(counts.map((count) => count.now)) / all) : null;
}
