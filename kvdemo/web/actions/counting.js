// Keeps the server's count of each ratio's verdicts up to date.

import { countedRatios, finishedRunsOf, tallyAt, verdictsAt } from "../runs/questions.js";

/** Fetch the counts that are missing or out of date. @param {Store} store @param {Api} api */
export async function recount(store, api) {
  const { comparison: first, draft } = store.state;
  if (!first) return;
  for (const ratio of countedRatios(first, draft.followUps)) {
    if (tallyAt(first, draft.followUps, ratio)) continue;
    const { lanes, question_visible } = first.prompt.request;
    const verdicts = verdictsAt(first, draft.followUps, ratio);
    const strategies = lanes.map((lane) => lane.strategy);
    const tally = await api.call("tally", { verdicts, strategies, question_visible });
    // A later call, with later verdicts, may have been answered first.
    if (!tallyAt(first, store.state.draft.followUps, ratio)) first.tallies.set(ratio, { verdicts, tally });
    store.revise();
  }
}

/** @param {Store} store @param {Api} api */
export function keepCounting(store, api) {
  store.watch(
    (state) => [state.comparison, state.draft.followUps, finishedRunsOf(state)],
    store.guard("ask", () => recount(store, api)),
  );
}
