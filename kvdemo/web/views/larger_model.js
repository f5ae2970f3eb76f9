// When even the full cache misses the answer, the model is at fault and not the compression. This offers a larger one.

import { button, setText } from "../lib/dom.js";
import { onShow, resultsAndInputs, staleInputs } from "../state/derived.js";

/** As its name gives them, such as 135M or 1.7B. @param {string} name */
function parametersOf(name) {
  const [, number = 0, unit = ""] = name.match(/-(\d+(?:\.\d+)?)([MB])\b/i) ?? [];
  return +number * (unit.toUpperCase() === "B" ? 1e9 : 1e6);
}

/** The largest on offer, if it is larger than the draft's. Few models can read a picture, so one rules it out.
 * @param {Draft} draft @param {Settings} settings */
function largerModel({ model, image }, { models }) {
  const [largest] = models.toSorted((one, other) => parametersOf(other.name) - parametersOf(one.name));
  return !image && largest && parametersOf(largest.name) > parametersOf(model) ? largest : null;
}

/** @param {Store} store @param {Pick<Actions, "editing" | "comparing">} actions */
export function largerModelOffer(store, { editing, comparing }) {
  const larger = () => largerModel(store.state.draft, store.settings);
  function run() {
    editing.edit({ model: larger()?.name });
    comparing.generate();
  }
  const element = button("", run, { id: "larger-model", class: "kv-link" });
  store.watch(resultsAndInputs, () => {
    const missed = onShow(store)?.run.verdict?.caveat === "full cache wrong" && !staleInputs(store).length;
    const model = missed && !store.settings.static && larger();
    element.hidden = !model;
    if (model)
      setText(element, `Try a larger model: ${model.title}${store.settings.metered ? " (uses GPU quota)" : ""}`);
  });
  return element;
}
