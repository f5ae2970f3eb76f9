// A lane's answer, token by token and tinted by drift. The pointer or the arrow keys choose a token.

import { fill, h } from "../lib/dom.js";
import { percent, quoted, sliderPercent } from "../lib/format.js";

const FULL_TINT = 3; // nats of drift

export class Answer {
  #text = h("p");
  element = h("div", { class: "kv-answer", tabindex: 0, role: "group", "aria-label": "Answer" }, this.#text);
  /** @type {Lane | null} */
  #lane = null;
  #written = 0;
  #step = -1;
  /** The tokens that are marked as giving the answer. @type {Place | null} */
  #said = null;

  /** @param {(step: number) => void} choose */
  constructor(choose) {
    this.#text.addEventListener("pointerover", ({ target }) => {
      const { step } = /** @type {HTMLElement} */ (target).dataset;
      if (step) choose(+step);
    });
    new ResizeObserver(() => this.#revealAnswer()).observe(this.element);
    this.element.addEventListener("focus", () => this.#step < 0 && this.#written && choose(0));
    this.element.addEventListener("keydown", (event) => {
      const next = { ArrowLeft: this.#step - 1, ArrowRight: this.#step + 1, Home: 0, End: Infinity }[event.key];
      if (next === undefined || !this.#written) return;
      event.preventDefault();
      choose(Math.max(0, Math.min(this.#written - 1, next)));
      this.#text.querySelector(".kv-focus")?.scrollIntoView({ block: "nearest" });
    });
  }

  clear() {
    fill(this.#text);
    [this.#lane, this.#written, this.#said] = [null, 0, null];
  }

  /** Adds only the tokens that are new, so it is cheap enough for every message. @param {Lane} lane */
  show(lane) {
    const { run } = lane;
    if (lane !== this.#lane) {
      fill(this.#text, h("span", { class: "kv-prefix" }, run.prompt.request.answer_prefix));
      if (this.#said) requestAnimationFrame(() => !this.#said && (this.element.scrollTop = 0));
      [this.#lane, this.#written, this.#said] = [lane, 0, null];
    }
    for (; this.#written < lane.tokens.length; this.#written++) {
      const ratio = lane.start.movable ? run.changes.get(this.#written) : undefined;
      if (ratio !== undefined) {
        const words = `→${sliderPercent(ratio, run.start.bySize)}`;
        this.#text.append(h("span", { class: "kv-change", title: "The ratio changed here" }, words));
      }
      this.#text.append(tokenSpan(lane.tokens[this.#written], this.#written));
    }
    this.element.classList.toggle("kv-following", run.streaming);
    this.element.classList.toggle("kv-silent", lane.result?.text.trim() === "");
    this.#markAnswer(lane.judgement?.said ?? null);
  }

  /** @param {Place | null} said */
  #markAnswer(said) {
    if (said === this.#said) return;
    this.#said = said;
    for (const span of /** @type {NodeListOf<HTMLElement>} */ (this.#text.querySelectorAll("[data-step]"))) {
      const step = Number(span.dataset.step);
      span.classList.toggle("kv-gives", said !== null && said.start <= step && step < said.stop);
    }
    requestAnimationFrame(() => this.#revealAnswer()); // by then the page has been laid out once, for all lanes
  }

  /** Scroll this box alone, by whole lines, until the words of the answer are in view. */
  #revealAnswer() {
    const [box, words] = [this.element, this.#text.querySelectorAll(".kv-gives")];
    const top = this.#text.getBoundingClientRect().top;
    const line = parseFloat(getComputedStyle(box).lineHeight);
    if (!words.length || !box.clientHeight) return;
    const firstLine = Math.floor((words[0].getBoundingClientRect().top - top + line / 2) / line);
    const lastLine = Math.floor((words[words.length - 1].getBoundingClientRect().bottom - top - line / 2) / line);
    const lines = Math.max(1, Math.floor((box.clientHeight + 1) / line));
    box.scrollTop = line * Math.min(firstLine, Math.max(0, lastLine + 1 - lines));
  }

  /** @param {number} step -1 for none */
  mark(step) {
    this.#step = step;
    this.#text.querySelector(".kv-focus")?.classList.remove("kv-focus");
    this.#text.querySelector(`[data-step="${step}"]`)?.classList.add("kv-focus");
  }
}

/** @param {TokenMessage} token @param {number} step */
function tokenSpan({ text, labels, logprob, kl, departs }, step) {
  const notes = [
    `Token ${step + 1}, ${quoted(labels)}: probability ${percent(Math.exp(logprob), 1)}`,
    kl !== null && `drift ${kl.toFixed(3)}`,
    departs && "the first that the full cache would not choose",
  ];
  const strength = 0.4 * Math.min(1, (kl ?? 0) / FULL_TINT);
  const style = strength > 0.03 && `--drift:${percent(strength)}`;
  const title = notes.filter(Boolean).join(", ");
  const marks = [departs && "kv-departs", text.includes("\n") && "kv-break"].filter(Boolean).join(" ");
  return h("span", { class: marks, style, title, "data-step": step }, text);
}
