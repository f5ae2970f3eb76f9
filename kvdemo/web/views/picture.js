// A lane's picture twice: with the removed patches veiled, and lit by one new token's attention.

import { weightOf } from "../charts/maps.js";
import { fill, h } from "../lib/dom.js";
import { percent, quoted } from "../lib/format.js";
import { mean, range } from "../lib/numbers.js";
import { attentionOf } from "../runs/attention_slice.js";
import { rowsOf, tally } from "../runs/masks.js";

/** @param {HTMLElement} element @param {Column} column @param {import("../charts/maps.js").Frame} frame */
export function drawPicture(element, column, { view, settings }) {
  const { lane } = column;
  const { picture } = lane.run.prompt;
  if (!picture) return void (element.firstChild && fill(element));
  const { positions, uri } = picture;
  const side = Math.ceil(Math.sqrt(positions.length));

  /** @param {string} caption @param {(position: number) => number[]} colourAt */
  function overlay(caption, colourAt) {
    const canvas = h("canvas", { width: side, height: side });
    const pixels = range(side * side).flatMap((at) => (at < positions.length ? colourAt(positions[at]) : [0, 0, 0, 0]));
    canvas.getContext("2d")?.putImageData(new ImageData(new Uint8ClampedArray(pixels), side), 0, 0);
    return h("figure", {}, h("div", {}, h("img", { src: uri, alt: caption }), canvas), h("figcaption", {}, caption));
  }

  // A preview knows only what the compression keeps, so that comes first. Some strategies remove more as they write.
  const rows = rowsOf(lane.run.prompt, view.layer, view.head);
  /** @param {number} at */
  const shares = (at) => {
    const { now, later } = tally(column.mask, rows, at, at + 1);
    return { first: (now + later) / rows.length, now: now / rows.length };
  };
  const [first, now] = [mean(positions.map((at) => shares(at).first)), mean(positions.map((at) => shares(at).now))].map(
    (share) => percent(share),
  );
  const figures = [
    overlay(`Patches kept: ${first}${now === first ? "" : `, later ${now}`}`, (at) => [
      40,
      42,
      48,
      235 * (1 - shares(at).now),
    ]),
  ];

  const attention = attentionOf(lane).rows;
  const step = Math.min(view.token ?? (lane.run.streaming ? Infinity : 0), attention.length - 1);
  const codes = column.exact && attention[step];
  if (codes) {
    /** @param {number} at */
    const weightAt = (at) => weightOf(codes[at], settings);
    const peak = Math.max(1e-30, ...positions.map(weightAt));
    figures.push(
      overlay(`Where ${quoted(lane.tokens[step].label)} looks`, (at) => [
        20,
        0,
        40,
        225 * (1 - Math.sqrt(weightAt(at) / peak)),
      ]),
    );
  }
  fill(element, figures);
}
