// Which entries a cache holds. A row is one KV head of one layer.

import { unpack } from "../lib/bytes.js";
import { range, total } from "../lib/numbers.js";

/**
 * @typedef {object} Mask
 * @property {Uint8Array} kept [row, context]: 1 for what stayed when the context was compressed
 * @property {Uint8Array} held [row, stride]: 1 for what is there now
 * @property {number} context
 * @property {number} stride
 * @property {number} seen the positions read so far
 * @property {number} removed the share of the context that `kept` lacks
 */

/** A lane's masks at every whole percent, from its strategy's ranking. */
export class Preview {
  /** @type {{percent: number, mask: Mask} | undefined} */
  #last;

  /** @param {PackedPreview} packed @param {number} rows */
  constructor(packed, rows) {
    this.packed = packed;
    this.rows = rows;
    this.rank = new Uint16Array(unpack(packed.rank).buffer);
    this.counts = new Uint16Array(unpack(packed.counts).buffer);
  }

  /** @param {number} percent @returns {Mask} */
  mask(percent) {
    if (this.#last?.percent === percent) return this.#last.mask;
    const { rank, rows } = this;
    const counts = this.counts.subarray(percent * rows, (percent + 1) * rows);
    const [kept, context] = [new Uint8Array(rank.length), rank.length / rows];
    for (let row = 0; row < rows; row++) {
      for (let at = row * context, count = counts[row]; at < (row + 1) * context; at++) {
        kept[at] = (rank[at] - count) >>> 31; // rank < count, with no branch
      }
    }
    const mask = {
      kept,
      held: kept,
      context,
      stride: context,
      seen: context,
      removed: 1 - total(counts) / kept.length,
    };
    this.#last = { percent, mask };
    return mask;
  }
}

/** The rows of a layer and a head, either of which may be null for all.
 * @param {Prompt} prompt @param {number | null} layer @param {number | null} head */
export function rowsOf({ layers, heads }, layer, head) {
  const ownHeads = head === null ? range(heads) : [head];
  return (layer === null ? range(layers) : [layer]).flatMap((one) => ownHeads.map((other) => one * heads + other));
}

/** Among `rows` and positions [first, stop): the entries, those held, and those that left after the compression.
 * @param {Mask} mask @param {number[]} rows @param {number} first @param {number} stop */
export function tally({ held, kept, context, stride, seen }, rows, first, stop) {
  let now = 0;
  let later = 0;
  stop = Math.min(stop, seen);
  for (let index = 0; index < rows.length; index++) {
    for (let at = first, row = rows[index]; at < stop; at++) {
      const here = held[row * stride + at];
      now += here;
      later += (at < context ? kept[row * context + at] : 1) & (here ^ 1);
    }
  }
  return { all: rows.length * Math.max(0, stop - first), now, later };
}
