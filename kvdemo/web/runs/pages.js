// All of a page's runs as the messages that they were sent. The server turns that into a report, and a report into that.

import { listed, sliderPercent } from "../lib/format.js";
import { Comparison } from "./comparison.js";
import { countedRatios, tallyAt, verdictsAt } from "./questions.js";

/** @param {Comparison} first @param {Run} run the one that a report is of @param {FollowUp[]} followUps @returns {Page} */
export function toPage(first, run, followUps) {
  const later = followUps.map((followUp) => {
    const comparison = first.followUps.get(followUp);
    const asked = comparison?.runs.get(comparison.answered[0] ?? null);
    return { ...followUp, messages: comparison && asked ? comparison.messagesFrom(asked) : [] };
  });
  const tallies = countedRatios(first, followUps).map((ratio) => ({ ratio, tally: tallyAt(first, followUps, ratio) }));
  return { questions: [{ question: "", expected: "", messages: first.messagesFrom(run) }, ...later], tallies };
}

/** @param {Page} page @param {string} file @param {(form: Form) => Draft} draftOf */
export function fromPage({ questions: [first, ...later], tallies }, file, draftOf) {
  const comparison = new Comparison(draftOf(/** @type {PromptMessage} */ (first.messages[0])), file);
  for (const message of first.messages) comparison.receive(message, "saved");
  const followUps = later.map(({ question, expected, messages }) => {
    const [followUp, answers] = [{ question, expected }, new Comparison(comparison.inputs, file, comparison)];
    for (const message of messages) answers.receive(message, "saved");
    if (messages.length) comparison.followUps.set(followUp, answers);
    return followUp;
  });
  for (const { ratio, tally } of tallies) {
    if (tally) comparison.tallies.set(ratio, { verdicts: verdictsAt(comparison, followUps, ratio), tally });
  }
  return { comparison, draft: { ...comparison.inputs, followUps } };
}

/** In words, the slider's places that a saved comparison has answers for, and those that it lacks.
 * @param {Comparison} comparison */
export function coverage({ answered, planned, current, inputs }) {
  /** @param {number[]} ratios */
  const places = (ratios) =>
    listed(ratios.map((ratio) => sliderPercent(ratio, inputs.bySize))) + (inputs.bySize ? "" : " removed");
  const held = answered.length ? answered : [current?.ratio ?? null].filter((ratio) => ratio !== null);
  if (!held.length) return "";
  const lacking = planned.ratios.filter((ratio) => !held.includes(ratio)).sort((one, other) => one - other);
  const elsewhere = "Elsewhere on the slider, the answers shown are those of the nearest place that it has.";
  if (planned.ratios.length && !lacking.length)
    return `It has answers at all ${held.length} marked places of the slider.`;
  return `It has answers only at ${places(held)}${lacking.length ? `, and lacks those at ${places(lacking)}` : ""}. ${elsewhere}`;
}
