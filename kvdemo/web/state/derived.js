// What follows from the state. None of it is stored, so none of it can be left behind.

import { toRatio } from "../lib/numbers.js";
import { countedRatios, tallyAt } from "../runs/questions.js";
import { differences, fromForm, toRequest } from "./draft.js";

/** What has changed in the form since the comparison ran. @param {Store} store */
export function staleInputs({ state: { comparison, draft }, settings }) {
  return comparison ? differences(comparison.inputs, draft, settings) : [];
}

/** @param {Store} store */
export const sliderRatio = ({ state }) => toRatio(state.draft.percent);

/** Which question the board shows: 0 for the form's own. @param {Store} store */
export function questionOnShow({ state: { comparison, draft, shownFollowUp } }) {
  return shownFollowUp && comparison?.followUps.has(shownFollowUp) ? draft.followUps.indexOf(shownFollowUp) + 1 : 0;
}

/** That question's comparison. @param {Store} store */
export function comparisonOnShow(store) {
  const { comparison, draft } = store.state;
  return comparison?.followUps.get(draft.followUps[questionOnShow(store) - 1]) ?? comparison;
}

/** The run that the slider shows, and each lane's column. @param {Store} store */
export const onShow = (store) => comparisonOnShow(store)?.at(sliderRatio(store)) ?? null;

/** Null unless several questions have answers at the slider's ratio. Its `tally` is null until the server has counted.
 * @param {Store} store */
export function countOnShow(store) {
  const { comparison, draft } = store.state;
  if (!comparison) return null;
  const ratio = countedRatios(comparison, draft.followUps).find((one) => one === null || one === sliderRatio(store));
  return ratio === undefined ? null : { ratio, tally: tallyAt(comparison, draft.followUps, ratio) };
}

/** The request of the run on show, slider moves included, if it is what the form says. Otherwise the form's.
 * @param {Store} store */
export function requestOnShow(store) {
  const [shown, { draft }] = [onShow(store), store.state];
  const dropped = shown?.run.scripted && shown.run.changes.size > 0 && !draft.ratio_changes.length;
  const current = shown?.exact && shown.run.whole && shown.run.finished && !dropped && !staleInputs(store).length;
  return current
    ? { request: shown.run.replay, timing: shown.run.finished?.results.timing, what: "the run on show" }
    : { request: toRequest(draft, store.settings), timing: null, what: "the form's request" };
}

/** The values on which `onShow` and `staleInputs` depend. @param {State} state */
export const resultsAndInputs = (state) => [state.comparison, state.revision, state.draft, state.shownFollowUp];

/** The index of the example whose texts a draft has, or -1. @param {Draft} draft @param {Settings} settings */
export function exampleIn({ context, question, image }, settings) {
  return settings.examples.findIndex(
    ({ request }) => request.context === context && request.question === question && request.image === image,
  );
}

/** Whether a draft is an example with nothing changed but the slider, or the model too.
 * @param {Draft} draft @param {Settings} settings */
export function isUntouched(draft, settings, anyModel = false) {
  const form = settings.examples[exampleIn(draft, settings)];
  if (!form) return false;
  const example = { ...fromForm(form), ...(anyModel && { model: draft.model }) };
  return !differences(example, draft, settings).length;
}
