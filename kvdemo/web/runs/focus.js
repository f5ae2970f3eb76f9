// Which word of which answer says most, for the text to be lit by until the visitor points at another.

import { least, range } from "../lib/numbers.js";

const SINKS = 4;

/** In a lane that lost the answer, the word that missed it most. In any other, the one that looked at it hardest.
 * @param {Column[]} columns @param {Place | null} place */
export function tellingWord(columns, place) {
  const column = columns.findLast(({ lane }) => lane.judgement?.outcome === "lost") ?? columns.at(-1);
  if (!column) return null;
  const { lane } = column;
  const [first, stop] = place ? [place.start, place.stop] : [SINKS, lane.run.context];
  const rows = place ? lane.rows("peak") : [];
  /** @param {number} step */
  const strength = (step) => {
    const missed = [...lane.missed(step)].filter(([at]) => first <= at && at < stop).map(([, weight]) => weight);
    const looked = Math.max(0, ...(rows[step]?.subarray(first, stop) ?? [])) / 255;
    return Math.max(0.01, looked, ...missed) * (/[\p{L}\p{N}]/u.test(lane.tokens[step].text) ? 1 : 0.001);
  };
  return { column, step: least(range(lane.tokens.length), (step) => -strength(step)) ?? 0 };
}

/** The middle of the stretch of context that an answer looked at most. @param {Uint8Array[]} rows @param {number} context @param {number} width */
export function busiestStretch(rows, context, width) {
  // What every word looks at says nothing about any one of them.
  const gains = range(context).map((at) => {
    const column = rows.map((row) => row[at]);
    return at < SINKS ? 0 : Math.max(0, Math.max(...column) - 2 * Math.min(...column)) ** 3;
  });
  let [best, most, sum] = [0, 0, 0];
  for (let at = 0; at < context; at++) {
    sum += gains[at] - (gains[at - width] ?? 0);
    if (sum > most) [best, most] = [at, sum];
  }
  return Math.max(0, best - width / 2);
}
