// What the lesson says. Every figure in it is read from a recording, so it is true of whichever model is on the board.

import { bytes, listed, percent, quoted, sliderPercent, whole } from "../lib/format.js";
import { mean } from "../lib/numbers.js";
import { bytesFigure, queryFigure, readingFigure, TOKEN_BYTES } from "./drawings.js";
import { RECORDING } from "./recording.js";

/**
 * @typedef {object} Scene
 * @property {string} text
 * @property {HTMLElement} [figure]
 * @property {Lane[]} [lanes] to point at
 * @property {number[]} [ratios] for the slider to pass through
 * @property {Span} [positions] for the maps to zoom to
 *
 * @typedef {{title: string, scene: (settings: Settings) => Scene}} DrawnStep
 * @typedef {{title: string, example: number, scene: (comparison: Comparison) => Scene}} BoardStep
 */

const [BURIED_FACT, SINKS, FOUR_BITS] = [0, 1, 3]; // among the examples
const OPENING_TOKENS = 48;

/** @type {(DrawnStep | BoardStep)[]} */
export const STEPS = [
  {
    title: "Each token leaves a key and a value",
    scene: () => ({
      text:
        `A language model reads a text in pieces called tokens. For each token it works out two lists of numbers, ` +
        `a key and a value, and keeps them. That store is the KV cache, and one token's pair is an entry. ` +
        `These squares are the real ${RECORDING.shape.width} numbers of each, recorded from ${RECORDING.model}.`,
      figure: readingFigure(),
    }),
  },
  {
    title: "A new token's query reads them",
    scene: () => ({
      text:
        `To choose the next word, the newest token makes a third list, its query, and compares that with every key. ` +
        `The better a key matches, the more weight its value gets in the result. This is attention. ` +
        `Press another token to see what its query reads.`,
      figure: queryFigure(),
    }),
  },
  {
    title: "The bytes add up",
    scene: () => ({
      text:
        `That was one head, in layer ${RECORDING.layer}. Every layer has several heads, each with entries of its own, ` +
        `so even this small model keeps ${bytes(TOKEN_BYTES)} for each token. A larger model that reads a book of ` +
        `${whole(RECORDING.larger.longest)} tokens keeps gigabytes, for each user. How much of that can go?`,
      figure: bytesFigure(),
    }),
  },
  { title: "Remove entries, and a fact can go", example: BURIED_FACT, scene: removing },
  { title: "The first tokens are attention sinks", example: SINKS, scene: sinks },
  { title: "Round the numbers instead", example: FOUR_BITS, scene: rounding },
  { title: "Refit what stays", example: BURIED_FACT, scene: refitting },
  {
    title: "Now try a text of your own",
    scene: (/** @type {Settings} */ settings) => ({
      text: settings.static
        ? `This copy of the page has recordings and no model. The form says how to start kvdemo on your own machine, ` +
          `where the same page opens with a model behind it, and answers questions about any text that you paste.`
        : `How far a cache can shrink depends on the text and the question. Paste a text, ask about a fact in it, ` +
          `and press Generate. Then drag the slider. “Use this in code” gives you the setting that you end on.`,
    }),
  },
];

/** One strategy's lane at each recorded ratio, from the least removed to the most.
 * @param {Comparison} comparison @param {string} strategy */
function lanesOf(comparison, strategy) {
  const column = comparison.inputs.lanes.findIndex((lane) => lane.strategy === strategy);
  return comparison.answered.flatMap((ratio) => comparison.runs.get(ratio)?.laneIn(column) ?? []);
}

/** Those lanes up to the first that does not keep the answer, which is `lost`.
 * @param {Comparison} comparison @param {string} strategy */
function untilLost(comparison, strategy) {
  const lanes = lanesOf(comparison, strategy);
  const lost = lanes.find((lane) => !keeps(lane));
  return { kept: lost ? lanes.slice(0, lanes.indexOf(lost)) : lanes, lost };
}

/** @param {Lane} lane */
const keeps = (lane) => lane.judgement?.outcome === "kept";
/** @param {Lane} lane */
const ratioOf = (lane) => lane.run.ratio ?? 0;
/** @param {Lane} lane */
const sizeOf = (lane) => sliderPercent(ratioOf(lane), true);
/** @param {Lane} lane */
const nameOf = (lane) => lane.run.prompt.names[lane.run.start.columns[lane.index]];
/** The lanes of the example's own run. @param {Comparison} comparison */
const ownLanes = (comparison) => comparison.answerAt(comparison.inputs.percent / 100)?.lanes ?? [];

/** @param {Comparison} comparison @returns {Scene} */
function removing(comparison) {
  const { kept, lost } = untilLost(comparison, "kvzip");
  const last = kept[kept.length - 1];
  const ending = lost ? ` At ${sizeOf(lost)} it has lost the code.` : "";
  return {
    text:
      `Each card above is one cache, asked for a code that the text gives once. The slider sets the cache's size, and ` +
      `grey in the upper map is what has been removed. KVzip removes the entries that the model needs least to repeat ` +
      `the text. It still answers ${quoted(comparison.inputs.expected ?? "")} at ${sizeOf(last)}.${ending} ` +
      `Drag the slider to compare.`,
    lanes: [last],
    ratios: [...kept, lost ?? last].map(ratioOf),
  };
}

/** @param {Comparison} comparison @returns {Scene} */
function sinks(comparison) {
  const [, window, streaming] = ownLanes(comparison);
  /** @param {Lane} lane */
  const drift = (lane) => mean(lane.result?.kl ?? []).toFixed(2);
  return {
    text:
      `The lower maps show where each new word looked. Find the dark stripe at the full cache's left edge: heads park ` +
      `their spare attention on the first token. The sliding window removes that token, and its drift, which says how ` +
      `far its predictions stray from the full cache's, is ${drift(window)}. StreamingLLM is as small, but keeps the ` +
      `first four tokens, and drifts ${drift(streaming)}.`,
    lanes: [window, streaming],
    positions: [0, OPENING_TOKENS],
  };
}

/** @param {Comparison} comparison @returns {Scene} */
function rounding(comparison) {
  const [, rounded, ...removers] = ownLanes(comparison);
  const losers = removers.filter((lane) => !keeps(lane)).map(nameOf);
  return {
    text:
      `A cache can also keep every entry, and store each number in fewer bits. ${nameOf(rounded)} rounds 16 bits to ` +
      `about 4, which makes the cache ${percent(rounded.start.size ?? 0)} of its size, and it ` +
      `${keeps(rounded) ? "keeps" : "loses"} the answer. ${listed(losers)} reach that size by removing entries ` +
      `before they know the question, and lose it.`,
    lanes: [rounded],
  };
}

/** @param {Comparison} comparison @returns {Scene} */
function refitting(comparison) {
  const { kept } = untilLost(comparison, "auto");
  const last = kept[kept.length - 1];
  const rival = untilLost(comparison, "kvzip").kept.at(-1);
  return {
    text:
      `Auto, kvdemo's own strategy, does both. It removes entries, adjusts those that stay so that they stand in for ` +
      `the rest, and gives each only the bits that it needs, which its map shows. Here it keeps the code at ` +
      `${sizeOf(last)}, where removing alone needed ${rival ? sizeOf(rival) : "more"}. The price is that it takes longer to compress.`,
    lanes: [last],
    ratios: kept.map(ratioOf),
  };
}
