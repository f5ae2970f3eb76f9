// The lesson: a button that offers it, and a panel at the foot of the page that goes through its steps.

import { button, fill, h, narrow } from "../lib/dom.js";
import { toPercent } from "../lib/numbers.js";
import { isUntouched } from "../state/derived.js";
import { STEPS } from "./steps.js";

const KEY = "kvdemo-lesson"; // the step that this browser reached
const LAST = STEPS.length - 1;
const SLIDER_PACE = 220; // milliseconds for each ratio
const still = matchMedia("(prefers-reduced-motion: reduce)");

export class Tour {
  #at = 0;
  /** Goes up whenever the step changes, so that a slow earlier step gives way. */
  #turn = 0;
  /** The visitor's own draft, while an example stands in its place. @type {Draft | null} */
  #displaced = null;
  #title = h("h2", { id: "tour-title", tabindex: -1 });
  #text = h("p", { id: "tour-text", "aria-live": "polite" });
  #figure = h("div", { class: "kv-tour-figure" });
  #back = button("Back", () => this.#go(this.#at - 1), { id: "tour-back" });
  #next = button("", () => this.#advance(), { id: "tour-next", class: "kv-primary" });
  #dots = STEPS.map(({ title }, at) => button(`${at + 1}`, () => this.#go(at), { title, "aria-label": title }));

  /** @param {Store} store @param {Actions} actions */
  constructor(store, actions) {
    this.store = store;
    this.actions = actions;
    const reached = remembered();
    this.#at = reached && reached < LAST ? reached : 0;
    const invitation = reached === null && h("span", { class: "kv-invitation" }, "New to KV caches? Take the ");
    this.offer = button(
      [invitation, h("span", {}, "lesson")],
      () => (this.element.hidden ? this.#open() : this.#close()),
      { id: "start-tour", class: reached === null && "kv-primary", "aria-expanded": "false", "aria-controls": "tour" },
    );
    const close = button("✕", () => this.#close(), { id: "tour-close", "aria-label": "Close the lesson" });
    this.element = h(
      "aside",
      { id: "tour", hidden: true, "aria-label": "Lesson", onkeydown: (event) => this.#press(event) },
      h("header", {}, this.#title, close),
      h("div", { class: "kv-tour-body" }, this.#text, this.#figure),
      h("footer", {}, h("nav", { "aria-label": "Steps" }, this.#dots), this.#back, this.#next),
    );
  }

  #open() {
    this.element.hidden = false;
    this.offer.className = "";
    fill(this.offer, h("span", {}, "lesson")).ariaExpanded = "true";
    this.#go(this.#at);
    this.#title.focus({ preventScroll: true });
  }

  #close() {
    this.#leaveStep();
    this.#giveBack();
    this.element.hidden = true;
    this.offer.ariaExpanded = "false";
    this.offer.focus({ preventScroll: true });
    if (this.#at === LAST) this.#at = 0;
  }

  /** The last step ends in the text box, with its text selected, so that a paste replaces it. */
  #advance() {
    if (this.#at < LAST) return this.#go(this.#at + 1);
    this.#close();
    if (this.store.settings.static) return;
    const box = /** @type {HTMLTextAreaElement} */ (document.querySelector("#context textarea"));
    box.focus();
    box.select();
  }

  /** @param {KeyboardEvent} event */
  #press(event) {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (event.key === "Escape") this.#close();
    else if (step && STEPS[this.#at + step] && !event.altKey) this.#go(this.#at + step);
  }

  /** @param {number} at */
  async #go(at) {
    const [step, turn] = [STEPS[at], this.#leaveStep()];
    remember((this.#at = at));
    // Focus must not be lost with a control that goes away.
    const focused = document.activeElement;
    if (this.#figure.contains(focused) || (!at && focused === this.#back)) this.#next.focus({ preventScroll: true });
    this.#back.hidden = !at;
    fill(this.#next, at < LAST ? "Next" : this.store.settings.static ? "Done" : "Use my text");
    this.#dots.forEach((dot, index) => (dot.ariaCurrent = index === at ? "step" : null));
    fill(this.#title, step.title);
    this.store.update({ tab: "compare" });
    if (!("example" in step)) {
      this.#giveBack();
      // The step before leaves the slider at its far end, which is no place to start from with a text of one's own.
      if (
        at === LAST &&
        !this.store.state.draft.followUps.length &&
        isUntouched(this.store.state.draft, this.store.settings, true)
      )
        this.actions.opening.example(0);
      return this.#show(step.scene(this.store.settings), turn);
    }
    fill(this.#figure);
    fill(this.#text, "Loading the recording…");
    this.element.ariaBusy = "true";
    const comparison = await this.#recorded(step.example);
    if (turn !== this.#turn) return;
    const missing = "This step's recording could not be loaded. Press the step's number to try again.";
    return this.#show(comparison ? step.scene(comparison) : { text: missing }, turn);
  }

  /** @param {number} index */
  async #recorded(index) {
    const { store } = this;
    const { draft } = store.state;
    const shown = this.actions.opening.example(index);
    if (store.state.replaced.at(-1)?.draft === draft) this.#displaced ??= draft;
    await shown;
    return store.state.comparison;
  }

  /** Unless the visitor has since put another text of their own aside. */
  #giveBack() {
    if (this.#displaced && this.store.state.replaced.at(-1)?.draft === this.#displaced) this.actions.opening.undo();
    this.#displaced = null;
  }

  #leaveStep() {
    for (const card of document.querySelectorAll(".kv-taught")) card.classList.remove("kv-taught");
    return ++this.#turn;
  }

  /** @param {import("./steps.js").Scene} scene @param {number} turn */
  async #show({ text, figure, lanes = [], ratios = [], positions }, turn) {
    const { store, actions } = this;
    fill(this.#text, text);
    fill(this.#figure, figure);
    if (positions) store.look({ positions });
    const cards = lanes.flatMap(({ run, index }) => document.getElementById(`lane-${run.start.columns[index]}`) ?? []);
    for (const card of cards) card.classList.add("kv-taught");
    // Zoomed maps matter more than the verdict, and a phone has no room for both.
    if (cards.length) (positions || narrow.matches ? cards[0] : document.getElementById("verdict"))?.scrollIntoView();
    for (const ratio of still.matches ? ratios.slice(-1) : ratios) {
      actions.comparing.slide(toPercent(ratio));
      actions.comparing.release();
      const { draft } = store.state;
      await new Promise((resume) => setTimeout(resume, SLIDER_PACE));
      if (turn !== this.#turn) return;
      if (store.state.draft !== draft) break; // the visitor has taken over
    }
    this.element.ariaBusy = "false";
  }
}

function remembered() {
  try {
    const step = localStorage.getItem(KEY);
    return step === null ? null : +step;
  } catch {
    return null; // the browser forbids storage
  }
}

/** @param {number} step */
function remember(step) {
  try {
    localStorage.setItem(KEY, `${step}`);
  } catch {
    return;
  }
}
