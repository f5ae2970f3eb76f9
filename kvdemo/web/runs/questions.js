// The questions that were put to one set of caches: the form's own, and the follow-ups. Each has its own comparison.

/** Each question's comparison, if it has one, from the first on. @param {Comparison} first @param {FollowUp[]} followUps */
export const comparisonsOf = (first, followUps) => [first, ...followUps.map((one) => first.followUps.get(one))];

/** Each question's verdict at one ratio. Only these may be counted together.
 * @param {Comparison} first @param {FollowUp[]} followUps @param {number | null} ratio */
export const verdictsAt = (first, followUps, ratio) =>
  comparisonsOf(first, followUps).map((comparison) => comparison?.answerAt(ratio)?.verdict ?? null);

/** The ratios at which several questions have been answered. @param {Comparison} first @param {FollowUp[]} followUps */
export function countedRatios(first, followUps) {
  const ratios = new Set(followUps.flatMap((one) => [...(first.followUps.get(one)?.runs.keys() ?? [])]));
  return [...ratios]
    .filter((ratio) => verdictsAt(first, followUps, ratio).filter(Boolean).length > 1)
    .sort((one, other) => (one ?? 0) - (other ?? 0));
}

/** The server's count at a ratio, unless the questions or their answers have changed since.
 * @param {Comparison} first @param {FollowUp[]} followUps @param {number | null} ratio */
export function tallyAt(first, followUps, ratio) {
  const [held, verdicts] = [first.tallies.get(ratio), verdictsAt(first, followUps, ratio)];
  const current = held?.verdicts.length === verdicts.length && held.verdicts.every((one, at) => one === verdicts[at]);
  return current ? held.tally : null;
}

/** It changes whenever a question gets an answer, or a new verdict. @param {State} state */
export const finishedRunsOf = ({ comparison, draft }) =>
  comparison ? `${comparisonsOf(comparison, draft.followUps).map((one) => one?.finishedRuns)}` : "";
