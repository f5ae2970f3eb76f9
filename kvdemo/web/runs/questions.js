// The questions that were put to one set of caches: the form's own, and the follow-ups. Each has its own comparison.

import { Comparison } from "./comparison.js";
import { knownJudgements, packRun, toMessages } from "./reports.js";

/**
 * A follow-up in a report's `view`. One that was answered has its own prompt, and a packed run for each ratio.
 * @typedef {FollowUp & {
 *   request?: RunRequest, context_ids?: number[], question_ids?: number[], prompt_pieces?: string[],
 *   labels?: Prompt["labels"], runs: import("./reports.js").PackedRun[]
 * }} SavedFollowUp
 * @typedef {import("./reports.js").Report} Report
 */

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

/** @param {Comparison | undefined} comparison */
const runsOf = (comparison) =>
  [...(comparison?.runs.values() ?? [])].sort((one, other) => (one.ratio ?? 0) - (other.ratio ?? 0));

/** What a report's `view` holds of the follow-ups. @param {Comparison} first @param {FollowUp[]} followUps */
export function saveFollowUps(first, followUps) {
  /** @param {FollowUp} followUp @returns {SavedFollowUp} */
  const save = (followUp) => {
    const runs = runsOf(first.followUps.get(followUp));
    if (!runs.length) return { ...followUp, runs: [] };
    const { context_ids, question_ids, pieces, labels } = runs[0].prompt;
    const request = { ...runs[0].request, context: "", image: null }; // the report has these
    return { ...followUp, request, context_ids, question_ids, prompt_pieces: pieces, labels, runs: runs.map(packRun) };
  };
  const tallies = countedRatios(first, followUps).map((ratio) => ({ ratio, tally: tallyAt(first, followUps, ratio) }));
  return followUps.length ? { follow_ups: followUps.map(save), tallies } : {};
}

/** For each follow-up, the judgements of its saved runs. @param {Comparison} first @param {FollowUp[]} followUps */
export function followUpJudgements(first, followUps) {
  return followUps.map((followUp) => {
    const comparison = first.followUps.get(followUp);
    const [run] = runsOf(comparison);
    return comparison && run ? knownJudgements(comparison, run) : [];
  });
}

/** The report with a follow-up's prompt in place of its own. @param {Report} report @param {SavedFollowUp} saved @returns {Report} */
export function withPromptOf(report, { request, context_ids = [], question_ids = [], prompt_pieces, labels }) {
  const { context, image } = report.request;
  return {
    ...report,
    request: { ...report.request, ...request, context, image },
    context_ids,
    question_ids,
    prompt_pieces,
    view: { picture: report.view?.picture, labels },
  };
}

/** Give an opened comparison its report's follow-ups, and return them.
 * @param {Comparison} first @param {Report} report @param {Judgement[][]} judgements @returns {FollowUp[]} */
export function restoreFollowUps(first, report, judgements) {
  return (report.view?.follow_ups ?? []).map((saved, at) => {
    const followUp = { question: `${saved.question}`, expected: `${saved.expected ?? ""}` };
    if (!saved.runs.length) return followUp;
    const comparison = new Comparison(first.inputs, first.file, first);
    for (const message of toMessages(withPromptOf(report, saved), saved.runs, judgements[at])) {
      comparison.receive(message, "saved");
    }
    first.followUps.set(followUp, comparison);
    return followUp;
  });
}
