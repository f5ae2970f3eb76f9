// A lane's context as text, shaded by what the lane keeps.

import { fill, h } from "../lib/dom.js";
import { whole } from "../lib/format.js";
import { tally } from "../runs/masks.js";
import { outsideWords } from "../runs/windows.js";

const MOST_TOKENS = 3000;
const LEVELS = [
  "Removed",
  "Kept in under a third of the heads that can see it",
  "Kept in one to two thirds of the heads that can see it",
  "Kept in over two thirds of the heads that can see it",
  "Kept",
];

/** Draw the zoomed positions. Neighbours of one shade share an element.
 * @param {HTMLElement} element @param {Column} column @param {import("../charts/maps.js").Frame} frame */
export function drawContext(element, { lane, mask }, { view, place }) {
  const { prompt, context } = lane.run;
  const [first, wanted] = view.positions ?? [0, context];
  const stop = Math.min(wanted, context, first + MOST_TOKENS);
  const rows = prompt.layers.rowsOf(view.layer, view.head);
  const patches = new Set(prompt.picture?.positions);
  /** @type {{level: number | "outside", marked: boolean, text: string}[]} */
  const parts = [];
  for (let at = first; at < stop; at++) {
    const { all, now } = tally(mask, rows, at, at + 1);
    const level = !all ? "outside" : now === all ? 4 : Math.ceil((3 * now) / all);
    const marked = place !== null && place.start <= at && at < place.stop;
    if (parts.at(-1)?.level !== level || parts.at(-1)?.marked !== marked) parts.push({ level, marked, text: "" });
    parts[parts.length - 1].text += patches.has(at) ? "▪" : prompt.pieces[at];
  }
  /** @param {number | "outside"} level */
  const words = (level) => (level === "outside" ? `It lies ${outsideWords(view.layer)}` : LEVELS[level]);
  const spans = parts.map(({ level, marked, text }) =>
    h(
      marked ? "mark" : "span",
      { class: `kv-level-${level}`, title: (marked ? "The answer. " : "") + words(level) },
      text,
    ),
  );
  const rest = Math.min(wanted, context) - stop;
  fill(element, spans, rest > 0 && h("i", {}, ` … ${whole(rest)} more tokens. Zoom a map to read them.`));
  const mark = element.querySelector("mark");
  if (mark) element.scrollTop = mark.offsetTop - element.clientHeight / 2 + 10;
}
