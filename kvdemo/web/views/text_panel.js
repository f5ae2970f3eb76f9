// The text, lit by one word of one answer: where it looked, and what the full cache looked at that this lane lacks.

import { fill, h } from "../lib/dom.js";
import { percent, quoted, whole } from "../lib/format.js";
import { range } from "../lib/numbers.js";
import { attentionOf } from "../runs/attention.js";
import { tally } from "../runs/masks.js";
import { onShow } from "../state/derived.js";
import { correctBySelecting } from "./text_selection.js";

const MOST_TOKENS = 3000;
const FAINT = 0.06; // of a head's attention; less is not shown
const MISSED = 0.2;

export class TextPanel {
  #heading = h("h2", { id: "text-heading" });
  #text = h("p", { id: "text", class: "kv-context", tabindex: 0, role: "group", "aria-labelledby": "text-heading" });
  element = h("section", { class: "kv-text-panel" }, this.#heading, this.#text);
  /** @type {HTMLElement[]} */
  #spans = [];
  #first = 0;
  /** What the spans were made for. @type {unknown[]} */
  #made = [];
  /** @type {[Column, number, Frame] | null} */
  #drawn = null;

  /** @param {Store} store */
  constructor(store) {
    this.store = store;
    /** @param {number | null} pointed */
    const point = (pointed) => store.update({ pointed });
    this.#text.addEventListener("pointerover", ({ target }) => {
      const { at } = /** @type {HTMLElement} */ (target).dataset;
      if (at) point(+at);
    });
    for (const name of ["pointerenter", "focus"])
      this.#text.addEventListener(name, () => this.#drawn && !this.#spans.length && this.draw(...this.#drawn));
    for (const name of ["pointerleave", "blur"]) this.#text.addEventListener(name, () => point(null));
    this.#text.addEventListener("keydown", (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (!step) return;
      event.preventDefault();
      const at = (store.state.pointed ?? this.#first - 1) + step - this.#first;
      if (this.#spans[at]) point(this.#first + at);
      this.#reveal(this.#spans[at]);
    });
    store.watch(
      ({ pointed }) => [pointed],
      ({ pointed }) => {
        this.#text.querySelector(".kv-pointed")?.classList.remove("kv-pointed");
        this.#spans[(pointed ?? -1) - this.#first]?.classList.add("kv-pointed");
      },
    );
    correctBySelecting(store, this.#text);
    const placeOnShow = () => onShow(store)?.run.verdict?.place ?? null;
    store.watch(
      () => [JSON.stringify(placeOnShow())],
      () => {
        const [column, step = 0, frame] = this.#drawn ?? [];
        // The board draws a new run itself. Here, the same run has been judged by another answer.
        if (frame && column && onShow(store)?.columns[column.index]?.lane === column.lane)
          this.draw(column, step, { ...frame, place: placeOnShow() });
      },
    );
  }

  /** @param {Column} column @param {number} step @param {Frame} frame */
  draw(column, step, frame) {
    this.#drawn = [column, step, frame];
    const { view, place, settings } = frame;
    const { lane, mask } = column;
    const { prompt } = lane.run;
    const { focus, dragging } = this.store.state;
    const isNew = /** @type {Lane} */ (this.#made[0])?.run.prompt.pieces !== prompt.pieces;
    if (isNew && lane.run.streaming && !focus && !dragging && !this.#text.matches(":hover, :focus"))
      return this.#showUnlit(prompt);
    const { rows, weightOf } = attentionOf(lane, view, settings);
    const codes = column.exact ? rows[step] : undefined;
    const missed = codes ? lane.missed(step) : new Map();
    const word = lane.tokens[step]?.labels;
    fill(
      this.#heading,
      codes ? `${column.name}: where it looked to write ${quoted(word)}` : `${column.name}: what it holds`,
    );

    const stop = prompt.pieces.length + lane.tokens.length;
    const [[mostMissed] = []] = [...missed].filter(([at]) => at >= 4).sort((one, other) => other[1] - one[1]);
    // Until the visitor points at a word, the answer's place is what they need to see.
    const centre = (focus ? (mostMissed ?? place?.start) : (place?.start ?? mostMissed)) ?? 0;
    const from = view.positions?.[0] ?? centre - MOST_TOKENS / 2;
    this.#make(lane, Math.max(0, Math.min(from, stop - MOST_TOKENS)), stop);
    const heads = prompt.layers.rowsOf(view.layer, view.head);
    this.#spans.forEach((span, index) => {
      const at = this.#first + index;
      const { all, now } = tally(mask, heads, at, at + 1);
      const looked = codes && at < prompt.pieces.length + step ? weightOf(codes[at]) : 0;
      const lacked = missed.get(at) ?? 0;
      const shade = looked >= FAINT ? `--looked:${percent(looked)}` : "";
      const style = `--share:${percent(all ? now / all : 0)};${shade}`;
      const state = !all ? "kv-unseen" : now ? "" : "kv-removed";
      const marks = [
        shade && "kv-looked",
        lacked >= MISSED && "kv-missed",
        place && place.start <= at && at < place.stop && "kv-place",
      ];
      const names = [state, ...marks].filter(Boolean).join(" ");
      if (span.getAttribute("style") !== style) span.setAttribute("style", style);
      if (span.className !== names) span.className = names;
    });
    if (!this.#text.contains(getSelection()?.anchorNode ?? null) || getSelection()?.isCollapsed) {
      this.#reveal(this.#spans[centre - this.#first]);
    }
  }

  /** Until the answers end or the visitor asks, since a span for each token takes time from the model.
   * @param {Prompt} prompt */
  #showUnlit({ pieces }) {
    fill(this.#heading, "The text");
    fill(this.#text, h("span", {}, pieces.slice(0, MOST_TOKENS).join("").replaceAll("\n", "↵\u200b")));
    [this.#spans, this.#made] = [[], []];
  }

  /** @param {Lane} lane @param {number} first @param {number} end */
  #make(lane, first, end) {
    const { pieces, labels, picture } = lane.run.prompt;
    const made = [lane, first, end];
    if (made.every((part, at) => part === this.#made[at])) return;
    const reused = this.#first === first && /** @type {Lane} */ (this.#made[0])?.run.prompt.pieces === pieces;
    const patches = new Set(picture?.positions);
    /** A special token has no text of its own. @param {number} at */
    const textAt = (at) => {
      if (at >= pieces.length) return lane.tokens[at - pieces.length].text;
      return patches.has(at) ? "▪" : pieces[at] || (labels[at]?.startsWith("<") ? labels[at] : "");
    };
    const count = Math.min(end - first, MOST_TOKENS);
    const kept = reused ? this.#spans.slice(0, pieces.length - first) : [];
    for (const gone of [...this.#text.children].slice(kept.length)) gone.remove();
    const added = range(count - kept.length).map((index) => {
      const at = first + kept.length + index;
      return h("span", { "data-at": at }, textAt(at).replaceAll("\n", "↵\u200b"));
    });
    this.#text.append(...added);
    if (count < end) this.#text.append(h("i", {}, ` (${whole(count)} of ${whole(end)} tokens: zoom a map for others)`));
    [this.#spans, this.#first, this.#made] = [[...kept, ...added], first, made];
  }

  /** Scroll the panel alone, and only if it has to. @param {HTMLElement | undefined} span */
  #reveal(span) {
    const { scrollTop, clientHeight } = this.#text;
    if (span && (span.offsetTop < scrollTop || span.offsetTop + span.offsetHeight > scrollTop + clientHeight))
      this.#text.scrollTop = span.offsetTop - clientHeight / 2;
  }
}
