// A card's memory as a bar and a small sum: the text, the question and the answer, and both against the full cache.

import { h, setText } from "../lib/dom.js";
import { bytes, sizeShare } from "../lib/format.js";
import { memoryOf, memorySentences, partNames, sizeInWords } from "../runs/memory.js";

/** A line of the sum. @param {"text" | "rest" | "all"} kind */
function part(kind) {
  const [name, share] = [h("span"), h("b", { class: kind === "text" && "kv-size" })];
  const amount = h("span", { class: kind === "all" && "kv-held" });
  const label = h("span", {}, h("i", { class: `kv-key-${kind}` }), name, " ", share);
  return {
    element: h("p", { class: `kv-part kv-part-${kind}` }, label, amount),
    /** @param {string} words @param {string} percent @param {number | null} count */
    write(words, percent, count) {
      setText(name, words);
      setText(share, percent);
      setText(amount, count === null ? "" : bytes(count));
    },
  };
}

export class MemoryBar {
  #parts = { text: part("text"), rest: part("rest"), all: part("all") };
  #segments = [h("i", { class: "kv-key-text" }), h("i", { class: "kv-key-rest" })];
  element = h(
    "div",
    { class: "kv-result kv-memory" },
    h("span", { class: "kv-bar" }, this.#segments),
    Object.values(this.#parts).map(({ element }) => element),
  );

  /** @param {Column} column */
  show(column) {
    const [memory, names] = [memoryOf(column), partNames(column.lane.run.prompt.request)];
    const { size, text, rest, held, share, whole } = memory;
    this.#parts.text.write(names.text, sizeInWords(memory), text);
    this.#parts.rest.write(names.rest, "", rest);
    this.#parts.all.write("in all", share ? sizeShare(share) : "", held);
    const widths = text !== null && whole ? [text / whole, (rest ?? 0) / whole] : [share ?? size ?? 0, 0];
    this.#segments.forEach((segment, at) => (segment.style.width = `${100 * widths[at]}%`));
    this.element.title = memorySentences(column);
  }
}
