// The first tab: the prompt, the verdict, the slider and the lanes.

import { button, fold, h, narrow, row } from "../lib/dom.js";
import { Board } from "../views/board.js";
import { followUpView } from "../views/follow_up.js";
import { lanePicker } from "../views/lane_picker.js";
import { promptView } from "../views/prompt.js";
import { samplingView } from "../views/sampling.js";
import { sliderView } from "../views/slider.js";
import { statusLine } from "../views/status.js";
import { stripsView } from "../views/strips.js";
import { verdictView } from "../views/verdict.js";
import { sharePanel } from "./share.js";
import { timingPanel } from "./timing.js";

/**
 * @param {Store} store @param {Api} api
 * @param {{editing: Editing, comparing: Comparing, asking: Asking, studying: Studying, opening: import("../actions/opening.js").Opening}} actions
 */
export function comparePanel(store, api, { editing, comparing, asking, studying, opening }) {
  const board = new Board(store, api, followUpView(store, asking));
  const verdict = verdictView(store, (place, column) => board.showPlace(place, column));
  const lanes = lanePicker(store, api, editing);
  const options = fold("lane-options", "Options", samplingView(store, editing), lanes.options);
  const form = h(
    "div",
    { class: "kv-form" },
    promptView(store, api, editing, opening),
    h("div", { class: "kv-picker" }, lanes.list, options),
  );

  function generate() {
    const { top, bottom } = verdict.getBoundingClientRect();
    if (top < 0 || bottom > innerHeight / 2) verdict.scrollIntoView({ block: narrow.matches ? "start" : "nearest" });
    comparing.generate();
  }
  function stop() {
    asking.stop();
    comparing.stop();
  }
  form.addEventListener("keydown", (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && generate());
  const buttons = [
    button("Generate", generate, { id: "generate", class: "kv-primary" }),
    button("Stop", stop, { id: "stop" }),
  ];
  const controls = h(
    "div",
    { class: "kv-controls" },
    statusLine(store, "run", "status", true),
    sliderView(store, comparing, "ratio", buttons),
  );
  const toForm = row(
    button("Try a text of your own", () => form.querySelector("textarea")?.focus(), {
      class: "kv-link kv-narrow-only",
    }),
  );
  const element = h(
    "div",
    { class: "kv-compare" },
    toForm,
    verdict,
    controls,
    stripsView(store, comparing),
    board.element,
    sharePanel(store, api, opening, board),
    timingPanel(store, studying),
  );

  // A phone's first screen has room for the results or for the form, so there the form comes after the answers.
  const placeForm = () => (narrow.matches ? board.element.after(form) : element.prepend(form));
  narrow.addEventListener("change", placeForm);
  placeForm();
  return element;
}
