// A lane's answer, token by token, tinted by drift.

import { fill, h } from "../lib/dom.js";
import { percent, quoted, sliderPercent } from "../lib/format.js";

const FULL_TINT = 3; // nats of drift

/** @param {number} drift */
export function driftTint(drift) {
  const strength = 0.6 * Math.sqrt(Math.min(1, Math.max(0, drift) / FULL_TINT));
  return `rgb(230 159 0/${strength > 0.03 ? strength.toFixed(2) : 0})`;
}

export class Answer {
  #text = h("p");
  element = h("div", { class: "kv-answer", tabindex: 0, role: "group", "aria-label": "Answer" }, this.#text);
  /** @type {Lane | null} */
  #lane = null;
  #written = 0;

  /** @param {(step: number) => void} pointAt hears which token the pointer is on */
  constructor(pointAt) {
    this.#text.addEventListener("pointerover", ({ target }) => {
      const { step } = /** @type {HTMLElement} */ (target).dataset;
      if (step) pointAt(+step);
    });
  }

  clear() {
    fill(this.#text);
    this.#lane = null;
  }

  /** Adds only the tokens that are new, so it is cheap enough for every message. @param {Lane} lane */
  show(lane) {
    if (lane !== this.#lane) {
      fill(this.#text, h("span", { class: "kv-prefix" }, lane.run.request.answer_prefix));
      [this.#lane, this.#written] = [lane, 0];
    }
    for (; this.#written < lane.tokens.length; this.#written++) {
      const ratio = lane.run.changes.get(this.#written);
      if (ratio !== undefined && lane.start.movable) {
        this.#text.append(
          h(
            "span",
            { class: "kv-change", title: "The ratio changed here" },
            `→${sliderPercent(ratio, lane.run.bySize)}`,
          ),
        );
      }
      this.#text.append(tokenSpan(lane.tokens[this.#written], this.#written));
    }
    this.element.classList.toggle("kv-following", lane.run.streaming);
  }
}

/** @param {import("../runs/run.js").Token} token @param {number} step */
function tokenSpan({ text, label, logprob, kl, departs }, step) {
  const notes = [
    `Token ${step + 1}, ${quoted(label)}: probability ${percent(Math.exp(logprob), 1)}`,
    kl !== null && `drift ${kl.toFixed(3)}`,
    departs && "the full cache would choose another",
  ];
  const style = kl ? `background:${driftTint(kl)}` : null;
  return h(
    "span",
    { class: departs && "kv-departs", style, title: notes.filter(Boolean).join(", "), "data-step": step },
    text,
  );
}
