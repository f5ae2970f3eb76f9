// What follows from the state. None of it is stored, so none of it can be left behind.

import { toRatio } from "../lib/numbers.js";
import { differences, fromRequest } from "./draft.js";

/** What has changed in the form since the comparison ran. @param {Store} store */
export function staleInputs({ state: { comparison, draft }, settings }) {
  return comparison ? differences(comparison.inputs, draft, settings) : [];
}

/** @param {Store} store */
export const sliderRatio = ({ state }) => toRatio(state.draft.percent);

/** The run that the slider shows, and each lane's column. @param {Store} store */
export const onShow = (store) => store.state.comparison?.at(sliderRatio(store)) ?? null;

/** The values on which `onShow` and `staleInputs` depend. @param {State} state */
export const resultsAndInputs = (state) => [state.comparison, state.revision, state.draft];

/** The index of the example whose texts a draft has, or -1. @param {Draft} draft @param {Settings} settings */
export function exampleIn({ context, question, image }, settings) {
  return settings.examples.findIndex(
    ({ request }) => request.context === context && request.question === question && request.image === image,
  );
}

/** Whether a draft is an example with nothing changed but the slider, or the model too.
 * @param {Draft} draft @param {Settings} settings */
export function isUntouched(draft, settings, anyModel = false) {
  const request = settings.examples[exampleIn(draft, settings)]?.request;
  if (!request) return false;
  const example = fromRequest({ ...request, model: anyModel ? draft.model : request.model }, settings);
  return !differences(example, draft, settings).length;
}
