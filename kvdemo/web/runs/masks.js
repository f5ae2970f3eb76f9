// Which entries a cache holds. A row is one KV head of one layer, as layers.js lays them out.

import { total } from "../lib/numbers.js";
import { firstVisible, reachOf } from "./windows.js";

/**
 * @typedef {object} Mask
 * @property {Prompt} prompt
 * @property {Uint8Array} kept [row, context]: 1 for what stayed when the context was compressed
 * @property {Uint8Array} held [row, stride]: 1 for what is there now
 * @property {number} context
 * @property {number} stride
 * @property {number} seen the positions read so far
 * @property {number} removed the share of the full cache's context entries that `kept` lacks
 * @property {number | null} [meanBits] of a preview's entries, if each has bits of its own
 */

/** A mask's `removed`. @param {Prompt} prompt @param {number} kept how many entries stayed */
export function shareRemoved(prompt, kept) {
  const reach = reachOf(prompt, prompt.context_ids.length);
  const unpruned = total(prompt.layer_heads.map((heads, layer) => heads * reach[layer]));
  return unpruned ? 1 - kept / unpruned : 0;
}

/** A lane's masks at every whole percent, from its strategy's ranking. */
export class Preview {
  /** @type {{percent: number, mask: Mask} | undefined} */
  #last;

  /** @param {PackedPreview} packed @param {Prompt} prompt */
  constructor(packed, prompt) {
    this.packed = packed;
    this.prompt = prompt;
    this.rank = new Uint16Array(Uint8Array.fromBase64(packed.rank).buffer);
    this.counts = new Uint16Array(Uint8Array.fromBase64(packed.counts).buffer);
  }

  /** @param {number} percent @returns {Mask} */
  mask(percent) {
    if (this.#last?.percent === percent) return this.#last.mask;
    const { rank, prompt } = this;
    const { rows } = prompt.layers;
    const counts = this.counts.subarray(percent * rows, (percent + 1) * rows);
    const [kept, context] = [new Uint8Array(rank.length), rank.length / rows];
    for (let row = 0; row < rows; row++) {
      for (let at = row * context, count = counts[row]; at < (row + 1) * context; at++) {
        kept[at] = (rank[at] - count) >>> 31; // rank < count, with no branch
      }
    }
    const mask = {
      prompt,
      kept,
      held: kept,
      context,
      stride: context,
      seen: context,
      removed: shareRemoved(prompt, total(counts)),
      meanBits: this.packed.mean_bits?.[percent],
    };
    this.#last = { percent, mask };
    return mask;
  }
}

/** The mask just after the compression. @param {Mask} mask @returns {Mask} */
export const asCompressed = (mask) => ({ ...mask, held: mask.kept, stride: mask.context, seen: mask.context });

/**
 * Among `rows` and positions [first, stop): the entries within their layer's window, those of them that are held, those
 * that were removed after the compression, and the entries outside the window.
 * @param {Mask} mask @param {number[]} rows @param {number} first @param {number} stop
 */
export function tally({ held, kept, context, stride, seen, prompt }, rows, first, stop) {
  let all = 0;
  let now = 0;
  let later = 0;
  stop = Math.min(stop, seen);
  for (let index = 0; index < rows.length; index++) {
    const row = rows[index];
    const start = Math.max(first, firstVisible(prompt.layers.rowWindows[row], seen));
    all += Math.max(0, stop - start);
    for (let at = start; at < stop; at++) {
      const here = held[row * stride + at];
      now += here;
      later += (at < context ? kept[row * context + at] : 1) & (here ^ 1);
    }
  }
  return { all, now, later, outside: rows.length * Math.max(0, stop - first) - all };
}
