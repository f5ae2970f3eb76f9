// The lesson's first three figures: one head of a real model, as it reads a sentence of ten tokens.

import { button, fill, h } from "../lib/dom.js";
import { bytes, percent, quoted, visible, whole } from "../lib/format.js";
import { RECORDING } from "./recording.js";

const { tokens, shape } = RECORDING;
const LAST = tokens.length - 1;
export const TOKEN_BYTES = RECORDING.held / tokens.length;

/** A vector as a square of cells. The larger a number is, the stronger its cell's colour.
 * @param {"queries" | "keys" | "values"} kind @param {number} at */
function vector(kind, at) {
  const numbers = new Int8Array(Uint8Array.fromBase64(RECORDING[kind][at]).buffer);
  const cells = Array.from(numbers, (number) => h("i", { style: `opacity:${0.08 + (0.92 * (number + 127)) / 254}` }));
  return h("span", { class: `kv-vector kv-${kind}` }, cells);
}

/** A column for each token. @param {string} label @param {[string, HTMLElement[]][]} rows each with its heading */
function grid(label, rows) {
  for (const [, cells] of rows) cells.forEach((cell, at) => cell.style.setProperty("--at", `${at}`));
  const lines = rows.map(([heading, cells]) => [h("b", {}, heading), ...cells]);
  return h("div", { class: "kv-sentence-grid", role: "group", "aria-label": label }, lines);
}

/** @param {"keys" | "values"} kind */
const cached = (kind) => tokens.map((_, at) => vector(kind, at));

export function readingFigure() {
  const figure = grid("Each token of the sentence, with its key and its value", [
    ["Token", tokens.map((token) => h("span", { class: "kv-word" }, visible(token)))],
    ["Key", cached("keys")],
    ["Value", cached("values")],
  ]);
  figure.classList.add("kv-in-turn");
  return figure;
}

/** Pressing a token shows its query's weights. */
export function queryFigure() {
  const words = tokens.map((token, at) => button(visible(token), () => show(at), { class: "kv-word" }));
  const [queries, weights] = [0, 1].map(() => tokens.map(() => h("span", { class: "kv-cell" })));
  const [keys, values] = [cached("keys"), cached("values")];
  const caption = h("p", { class: "kv-hint", "aria-live": "polite" });

  /** @param {number} asking */
  function show(asking) {
    const row = RECORDING.weights[asking];
    const most = Math.max(...row);
    tokens.forEach((_, at) => {
      words[at].ariaPressed = `${at === asking}`;
      fill(queries[at], at === asking && vector("queries", at));
      fill(
        weights[at],
        at <= asking && h("span", { class: "kv-weight", style: `--share:${row[at]}` }, percent(row[at])),
      );
      keys[at].style.opacity = at <= asking ? "1" : "0";
      values[at].style.opacity = at <= asking ? `${0.15 + (0.85 * row[at]) / most}` : "0";
    });
    const chosen = quoted(tokens[row.indexOf(most)]);
    const outcome = asking === LAST ? ` The model then writes ${quoted(RECORDING.next)}.` : "";
    fill(
      caption,
      `The query of ${quoted(tokens[asking])} takes ${percent(most)} of its result from ${chosen}.`,
      outcome,
    );
  }
  show(LAST);
  const rows = /** @type {[string, HTMLElement[]][]} */ ([
    ["Token", words],
    ["Query", queries],
    ["Key", keys],
    ["Weight", weights],
    ["Value", values],
  ]);
  return h("div", {}, grid("One token's query, and the weight that it gives each earlier token", rows), caption);
}

/** The bars are on a logarithmic scale, since the last is 70 million times the first. */
export function bytesFigure() {
  const { model, numberBytes, longest, larger } = RECORDING;
  const rows = /** @type {[string, number][]} */ ([
    [`One token in one head: 2 × ${shape.width} numbers`, 2 * shape.width * numberBytes],
    [`One token in ${shape.heads} heads × ${shape.layers} layers`, TOKEN_BYTES],
    [`This sentence of ${tokens.length} tokens`, RECORDING.held],
    [`${whole(longest)} tokens in ${model}`, longest * TOKEN_BYTES],
    [`${whole(larger.longest)} tokens in ${larger.model}`, larger.longest * larger.tokenBytes],
  ]);
  const most = Math.log(rows[rows.length - 1][1]);
  const lines = rows.map(([name, count], at) => [
    h("span", {}, name),
    h("i", { style: `--at:${2 * at};width:${percent(Math.log(count) / most)}` }),
    h("b", {}, count < 1000 ? `${count} bytes` : bytes(count)),
  ]);
  const scale = h("p", { class: "kv-hint" }, "The bars are on a logarithmic scale.");
  return h("div", {}, h("div", { class: "kv-byte-bars kv-in-turn" }, lines), scale);
}
