// A lane's context as text, and its picture, shaded by what the lane keeps.

import { fill, h, percent, quoted, range, whole } from "./dom.js";
import { rowsOf, tally, weightOf } from "./maps.js";

const MOST_TOKENS = 3000;
const LEVELS = ["Pruned", "Kept in under a third", "Kept in one to two thirds", "Kept in over two thirds", "Kept"];

function shares(lane, view) {
  const rows = rowsOf(lane.run, view.layer, view.head);
  const { mask } = lane;
  return (at) => tally(mask, lane.run.context, rows, at, at + 1).now / rows.length;
}

/** The positions [first, stop) where the context spells the longest start of the first lane's answer, if any. */
export function findAnswer({ lanes, pieces, context }) {
  const text = pieces.slice(0, context).join("");
  const answer = lanes[0].tokens.map((token) => token.text).join("").trim();
  let length = 0;
  while (length < Math.min(60, answer.length) && text.includes(answer.slice(0, length + 1))) length++;
  const start = text.indexOf(answer.slice(0, length));
  if (length < 4 || start !== text.lastIndexOf(answer.slice(0, length))) return null;
  let offset = 0;
  const ends = pieces.map((piece) => (offset += piece.length));
  return [ends.findIndex((end) => end > start), ends.findIndex((end) => end >= start + length) + 1];
}

/** Draw the zoomed positions. Neighbours of one shade share an element. */
export function drawContext(element, lane, view, found) {
  const { pieces, context, picture } = lane.run;
  const [first, wanted] = view.positions ?? [0, context];
  const stop = Math.min(wanted, context, first + MOST_TOKENS);
  const [shareAt, patches, parts] = [shares(lane, view), new Set(picture?.positions), []];
  for (let at = first; at < stop; at++) {
    const share = shareAt(at);
    const level = share === 1 ? 4 : Math.ceil(3 * share);
    const marked = Boolean(found) && found[0] <= at && at < found[1];
    if (parts.at(-1)?.level !== level || parts.at(-1).marked !== marked) parts.push({ level, marked, text: "" });
    parts.at(-1).text += patches.has(at) ? "▪" : pieces[at];
  }
  const spans = parts.map(({ level, marked, text }) =>
    h(marked ? "mark" : "span", { class: `kv-level-${level}`, title: (marked ? "The first lane's answer. " : "") + LEVELS[level] + (level % 4 ? " of the heads" : "") }, text),
  );
  const rest = Math.min(wanted, context) - stop;
  fill(element, spans, rest > 0 && h("i", {}, ` … ${whole(rest)} more tokens. Zoom a heatmap to read them.`));
  const mark = element.querySelector("mark");
  if (mark) element.scrollTop = mark.offsetTop - element.clientHeight / 2 + 10;
}

/** The picture twice: with pruned patches veiled, and lit by one new token's attention. */
export function drawPicture(element, lane, view, rows) {
  const { picture, drawing } = lane.run;
  if (!picture) return fill(element);
  const side = Math.ceil(Math.sqrt(picture.positions.length));
  const overlay = (caption, colourAt) => {
    const canvas = h("canvas", { width: side, height: side });
    const pixels = range(side * side).flatMap((at) => (at < picture.positions.length ? colourAt(picture.positions[at]) : [0, 0, 0, 0]));
    canvas.getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(pixels), side), 0, 0);
    return h("figure", {}, h("div", {}, h("img", { src: picture.uri, alt: caption }), canvas), h("figcaption", {}, caption));
  };
  const shareAt = shares(lane, view);
  const kept = picture.positions.reduce((sum, at) => sum + shareAt(at), 0) / picture.positions.length;
  const figures = [overlay(`Patches kept: ${percent(kept)}`, (at) => [40, 42, 48, 235 * (1 - shareAt(at))])];
  const step = Math.min(view.token ?? (lane.run.report ? 0 : Infinity), rows.length - 1);
  if (rows[step]) {
    const weightAt = (at) => weightOf(rows[step][at], drawing.decades);
    const peak = Math.max(1e-30, ...picture.positions.map(weightAt));
    figures.push(overlay(`Where ${quoted(lane.tokens[step].label)} looks`, (at) => [20, 0, 40, 225 * (1 - Math.sqrt(weightAt(at) / peak))]));
  }
  fill(element, figures);
}
