// The first tab: the prompt beside the verdict, the slider and the lanes.

import { button, fold, h, narrow } from "../lib/dom.js";
import { Board } from "../views/board.js";
import { costNote } from "../views/cost.js";
import { followUpView } from "../views/follow_up.js";
import { laneOptions } from "../views/lane_options.js";
import { promptView } from "../views/prompt.js";
import { samplingView } from "../views/sampling.js";
import { sliderView } from "../views/slider.js";
import { statusLine } from "../views/status.js";
import { strategySelect } from "../views/strategy_select.js";
import { stripsView } from "../views/strips.js";
import { verdictView } from "../views/verdict.js";
import { sweepButton, sweepPanel } from "./sweep.js";

/** @param {Store} store @param {Api} api @param {Actions} actions */
export function comparePanel(store, api, { editing, comparing, asking, studying, opening }) {
  /** @param {number} index @param {string} strategy */
  const choose = (index, strategy) => comparing.runAfter(() => editing.chooseStrategy(index, strategy));
  /** One for each card, also when a card comes back. @type {HTMLElement[]} */
  const titles = [];
  const board = new Board(store, api, (index) => (titles[index] ??= strategySelect(store, index, choose)));
  const verdict = verdictView(store, (place) => board.showPlace(place), { editing, comparing });

  function generate() {
    if (narrow.matches || verdict.getBoundingClientRect().top < 0) verdict.scrollIntoView();
    comparing.generate();
  }
  function stop() {
    asking.stop();
    comparing.stop();
  }
  const prompt = promptView(store, api, editing, opening);
  const more = fold(
    "more",
    "More settings",
    prompt.optional,
    samplingView(store, editing),
    laneOptions(store, api, editing),
  );
  const form = h(
    "div",
    { class: "kv-form", onkeydown: (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && generate() },
    h("div", { class: "kv-fields" }, prompt.main, more),
    h("div", { class: "kv-go" }, button("Generate", generate, { id: "generate", class: "kv-primary" })),
  );
  // On a phone the form is under the answers, which an example replaces.
  form.addEventListener("click", ({ target }) => {
    if (narrow.matches && /** @type {Element} */ (target).closest("#example button")) verdict.scrollIntoView();
  });

  const sweep = h(
    "section",
    { id: "sweep", class: "kv-box", hidden: true },
    sweepPanel(store, studying, editing, comparing),
  );
  const toggle = sweepButton(sweep);
  const results = h(
    "div",
    { class: "kv-compare" },
    statusLine(store, "link"),
    verdict,
    h(
      "div",
      { class: "kv-controls" },
      sliderView(store, comparing, "ratio", [button("Stop", stop, { id: "stop" }), toggle]),
    ),
    stripsView(store, comparing),
    sweep,
    board.element,
    followUpView(store, asking),
    costNote(store),
  );
  const element = h("div", { class: "kv-two-sides" }, results);
  // A phone's first screen has room for the results or for the form, so there the form comes after the answers.
  const placeForm = () => (narrow.matches ? board.element.after(form) : element.prepend(form));
  narrow.addEventListener("change", placeForm);
  placeForm();
  return { element, board };
}
