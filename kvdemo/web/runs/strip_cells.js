// For each lane that follows the slider, how it fared at each ratio.

import { sliderPercent } from "../lib/format.js";
import { mean, toPercent } from "../lib/numbers.js";

/**
 * `from` and `to` are percents, halfway to its neighbours. `outcome` is null until the ratio is answered.
 * @typedef {{ratio: number, from: number, to: number, outcome: Outcome | null, verdict: Verdict | null,
 *   drift: number | null}} Cell
 * @typedef {{name: string, cells: Cell[], summary: string}} Strip
 */

const OUTCOMES = {
  kept: { mark: "✓", brief: "kept", words: "keeps the answer" },
  lost: { mark: "✕", brief: "lost", words: "loses the answer" },
  unsure: { mark: "?", brief: "unsure", words: "cannot be judged" },
  reference: { mark: "", brief: "reference", words: "the answer to match" },
};

/** With no answer to check, a reply is only the same as the full cache's, or not. */
const LIKENESS = {
  ...OUTCOMES,
  kept: { mark: "=", brief: "same", words: "matches the full cache word for word" },
  unsure: { mark: "≠", brief: "differs", words: "writes something else than the full cache" },
  reference: { mark: "", brief: "reference", words: "the reply to match" },
};

/** @param {Outcome} outcome @param {{basis: string} | null | undefined} verdict */
export const wordsFor = (outcome, verdict) => (verdict?.basis === "full cache" ? LIKENESS : OUTCOMES)[outcome];

/** @param {Comparison} comparison @param {number} maxPercent @returns {Strip[]} */
export function stripsOf(comparison, maxPercent) {
  const { planned, answered } = comparison.first ?? comparison; // a follow-up shows the first question's places
  const ratios = [...new Set([...planned.ratios, ...answered, ...comparison.answered])].sort(
    (one, other) => one - other,
  );
  const percents = ratios.map(toPercent);
  const lanes = comparison.nearest(0, (run) => run.whole)?.lanes ?? [];
  return lanes
    .filter((lane) => lane.start.movable && ratios.length)
    .map(({ index }) => {
      const cells = ratios.map((ratio, at) => {
        const lane = comparison.runs.get(ratio)?.laneIn(index);
        const [before = -Infinity, here, after = Infinity] = [percents[at - 1], percents[at], percents[at + 1]];
        return {
          ratio,
          from: Math.max(0, here - 5, (before + here) / 2),
          to: Math.min(maxPercent, here + 5, (here + after) / 2),
          outcome: lane?.judgement?.outcome ?? null,
          verdict: lane?.run.verdict ?? null,
          drift: lane?.result?.kl ? mean(lane.result.kl) : null,
        };
      });
      return { name: comparison.prompt.names[index], cells, summary: summary(cells, comparison.inputs.bySize) };
    });
}

/** The lanes that the slider does not move, each at its context's size. @param {Comparison} comparison */
export function marksOf(comparison) {
  const run = comparison.nearest(0, (one) => one.whole && one.verdict);
  return (run?.lanes ?? []).flatMap(({ index, start: { movable, size } }) => {
    const outcome = run?.verdict?.lanes[index].outcome;
    if (movable || size === null || size >= 1 || !outcome) return [];
    return {
      name: comparison.prompt.names[index],
      size,
      percent: 100 * (1 - size),
      outcome,
      verdict: run?.verdict ?? null,
    };
  });
}

/** It speaks only of ratios that were tried. @param {Cell[]} cells @param {boolean} bySize */
function summary(cells, bySize) {
  const tried = cells.filter((cell) => cell.outcome);
  const partly = tried.length > 1 && tried.length < cells.length ? ` (${tried.length} of ${cells.length} tried)` : "";
  return thresholds(tried, bySize) + partly;
}

/** @param {Cell[]} tried @param {boolean} bySize */
function thresholds(tried, bySize) {
  /** @param {Cell} cell */
  const at = ({ ratio }) => sliderPercent(ratio, bySize);
  const firstMiss = tried.findIndex((cell) => cell.outcome !== "kept");
  const last = tried.at(-1);
  if (!last) return "";
  const alike = last.verdict?.basis === "full cache";
  const holds = alike ? "same" : "holds";
  if (firstMiss < 0) return `${holds} at ${at(last)}${tried.length > 1 ? ` and ${bySize ? "above" : "below"}` : ""}`;
  if (!alike && tried.every((cell) => cell.outcome === "unsure")) return "cannot be judged";
  const fails = tried[firstMiss].outcome === "lost" ? "breaks" : alike ? "differs" : "unsure";
  const miss = `${fails} at ${at(tried[firstMiss])}`;
  const returns = tried.slice(firstMiss).some((cell) => cell.outcome === "kept") ? ", then on and off" : "";
  return (firstMiss ? `${holds} to ${at(tried[firstMiss - 1])}, ${miss}` : miss) + returns;
}
