// A lane's memory in its two parts: the text's, which the slider sets, and that of the question and the answer.

import { bytes, listed, sizeShare } from "../lib/format.js";

/** What to call the two parts. @param {Pick<SharedFields, "context" | "image" | "system" | "question_visible">} request */
export function partNames({ context, image, system, question_visible }) {
  const text = question_visible ? "prompt" : !image ? "text" : context.trim() ? "context" : "picture";
  const rest = [system && "system prompt", !question_visible && "question", "answer"];
  return { text, rest: listed(rest.flatMap((name) => name || [])) };
}

/**
 * What a column holds now. A report from before the parts were saved has only `size`, `held` and `share`.
 * @param {Column} column
 */
export function memoryOf({ lane, previewed, size }) {
  const [latest, fullText] = [lane.tokens.at(-1), lane.start.full_text_bytes ?? null];
  const held = lane.result?.held_bytes ?? latest?.held ?? null;
  const share = lane.judgement?.held_share ?? latest?.shares ?? null;
  const counted = latest?.text_bytes ?? null;
  const text = (previewed === null ? counted : null) ?? (fullText === null || size === null ? null : size * fullText);
  return {
    /** The text's share of the same text in the full cache, just after its compression and now. */
    size,
    sizeNow: text !== null && fullText ? text / fullText : size,
    text,
    /** In a preview, this is of the answer on show. */
    rest: held === null || counted === null ? null : held - counted,
    held: previewed === null ? held : null,
    /** Of all that the full cache holds, which is `whole`. */
    share: previewed === null ? share : null,
    whole: held && share ? held / share : fullText,
  };
}
/** @typedef {ReturnType<typeof memoryOf>} Memory */

/** Such as "size 20%", or "size 20% → 12%" for a text that has shrunk or grown since. @param {Memory} memory */
export function sizeInWords({ size, sizeNow }) {
  if (size === null) return "";
  const moved = sizeNow !== null && Math.abs(sizeNow - size) > 0.02 * size && sizeShare(sizeNow) !== sizeShare(size);
  return `size ${sizeShare(size)}${moved ? ` → ${sizeShare(sizeNow)}` : ""}`;
}

/** Why a lane holds more than the full cache, if its answer's length is the reason. @param {Column} column */
export function longerAnswer(column) {
  const { lane } = column;
  const full = lane.run.lanes.find(({ start }) => start.spec.strategy === "full");
  if (!full || (memoryOf(column).share ?? 0) <= 1 || lane.tokens.length <= full.tokens.length) return "";
  return `Over 100%, because it wrote ${lane.tokens.length} tokens and the full cache ${full.tokens.length}.`;
}

/** Every figure of a lane's memory, in sentences. @param {Column} column */
export function memorySentences(column) {
  const memory = memoryOf(column);
  const { size, sizeNow, text, rest, held, share } = memory;
  const names = partNames(column.lane.run.prompt.request);
  const moved = sizeInWords(memory).includes("→");
  const later = moved ? ` at first, and ${sizeShare(sizeNow ?? 0)} after what the lane wrote` : "";
  const against = share ? `, or ${sizeShare(share)} of all that the full cache holds` : "";
  return [
    size !== null && `The ${names.text} takes ${sizeShare(size)} of its uncompressed memory${later}.`,
    text !== null && rest !== null && `That is ${bytes(text)}, beside ${bytes(rest)} for the ${names.rest}.`,
    held !== null && `In all the lane holds ${bytes(held)}${against}.`,
    longerAnswer(column),
  ]
    .filter(Boolean)
    .join(" ");
}
