// Which word of which answer says most, for the text to be lit by until the visitor points at another.

import { least, range } from "../lib/numbers.js";

const SINKS = 4;
const TELLING = 0.25; // of a head's attention

/** In a lane that lost the answer, the word that missed it most. If that lane never got as far as needing the answer,
 * or no lane lost it, the last lane's word that looked at it hardest.
 * @param {Column[]} columns @param {Place | null} place */
export function tellingWord(columns, place) {
  const [loser, last] = [columns.findLast(({ lane }) => lane.judgement?.outcome === "lost"), columns.at(-1)];
  const missing = loser && strongestWord(loser, place);
  return missing && missing.strength >= TELLING ? missing : last ? strongestWord(last, place) : null;
}

/** @param {Column} column @param {Place | null} place */
function strongestWord(column, place) {
  const { lane } = column;
  const [first, stop] = place ? [place.start, place.stop] : [SINKS, lane.run.context];
  const rows = place ? lane.rows("peak") : [];
  const strengths = lane.tokens.map(({ text }, step) => {
    const missed = [...lane.missed(step)].filter(([at]) => first <= at && at < stop).map(([, weight]) => weight);
    const looked = Math.max(0, ...(rows[step]?.subarray(first, stop) ?? [])) / 255;
    return Math.max(0.01, looked, ...missed) * (/[\p{L}\p{N}]/u.test(text) ? 1 : 0.001);
  });
  const step = least(range(strengths.length), (at) => -strengths[at]) ?? 0;
  return { column, step, strength: strengths[step] ?? 0 };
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
