// The bits that a rounding lane stores for each number of an entry. kvdemo/schema/events.py describes what it sends.

import { tally } from "./masks.js";
import { firstVisible } from "./windows.js";

export const UNROUNDED = 16; // bits

/**
 * @typedef {Omit<EntryBits, "own"> & {own: Uint8Array | null, fewest: number, most: number, averaged: boolean}} Bits
 * `own` is laid out as the mask's `held`. A preview knows only the mean of such bits, and is `averaged`.
 */

/** It lasts as long as the mask that it was laid out for. @type {WeakMap<Mask, {packed: EntryBits, bits: Bits}>} */
const unpacked = new WeakMap();

/** Null for a lane that rounds nothing, and for a report from before bits were saved.
 * @param {Column} column @returns {Bits | null} */
export function bitsOf({ lane, mask, previewed }) {
  const first = lane.start.entry_bits;
  if (!first) return null;
  if (previewed !== null) {
    const mean = mask.meanBits;
    return alike(mean ? { ...first, keys: mean, values: mean } : first, Boolean(mean));
  }
  const step = lane.tokens.findLastIndex((token) => token.new_bits);
  const packed = lane.tokens[step]?.new_bits ?? first;
  if (packed.own === null) return alike(packed, false);
  if (unpacked.get(mask)?.packed !== packed) unpacked.set(mask, { packed, bits: spread(packed, lane, step) });
  return unpacked.get(mask)?.bits ?? null;
}

/** @param {EntryBits} packed @param {boolean} averaged @returns {Bits} */
function alike(packed, averaged) {
  const { keys, values } = packed;
  return { ...packed, own: null, fewest: Math.min(keys, values), most: Math.max(keys, values), averaged };
}

/** `packed` has half a byte for each entry that was held after new token `step`, or for -1 before the question.
 * @param {EntryBits} packed @param {Lane} lane @param {number} step @returns {Bits} */
function spread(packed, lane, step) {
  const { kept, context, stride, prompt } = lane.mask;
  const [{ rows }, seen] = [prompt.layers, step < 0 ? context : prompt.pieces.length + step];
  const own = new Uint8Array(rows * stride).fill(1); // first it is the mask of that moment
  for (let row = 0; row < rows; row++) own.set(kept.subarray(row * context, (row + 1) * context), row * stride);
  for (const { flips } of lane.tokens.slice(0, step + 1)) {
    for (const at of new Int32Array(Uint8Array.fromBase64(flips).buffer)) own[at] ^= 1;
  }
  const pairs = Uint8Array.fromBase64(packed.own ?? "");
  let [next, fewest, most] = [0, packed.keys, 0];
  for (let row = 0; row < rows; row++) {
    for (let at = row * stride; at < row * stride + seen; at++) {
      if (!own[at]) continue;
      const bits = (own[at] = next & 1 ? pairs[next++ >> 1] & 15 : pairs[next++ >> 1] >> 4);
      if (bits < fewest) fewest = bits;
      if (bits > most) most = bits;
    }
    own.fill(packed.keys, row * stride + seen, (row + 1) * stride);
  }
  return { ...packed, own, fewest, most: Math.max(fewest, most), averaged: false };
}

/** The bits of the keys and of the values at a position, where entries have none of their own.
 * @param {Bits} bits @param {number} at */
export const sidesAt = ({ keys, values, unrounded_keys, unrounded_values }, at) => [
  at >= (unrounded_keys ?? Infinity) ? UNROUNDED : keys,
  at >= (unrounded_values ?? Infinity) ? UNROUNDED : values,
];

/** The sum of the bits of the entries that `tally` counts as held. An entry's are the mean of its key's and its value's.
 * @param {Mask} mask @param {Bits} bits @param {number[]} rows @param {number} first @param {number} stop */
export function heldBits(mask, bits, rows, first, stop) {
  const { own, keys, values, unrounded_keys, unrounded_values } = bits;
  if (own) return ownBits(mask, own, rows, first, stop);
  /** @param {number} rounded @param {number | null} unrounded from this position on */
  const side = (rounded, unrounded) =>
    unrounded === null ? 0 : (UNROUNDED - rounded) * tally(mask, rows, Math.max(first, unrounded), stop).now;
  const { now } = tally(mask, rows, first, stop);
  return ((keys + values) * now + side(keys, unrounded_keys) + side(values, unrounded_values)) / 2;
}

/** @param {Mask} mask @param {Uint8Array} own @param {number[]} rows @param {number} first @param {number} stop */
function ownBits({ held, stride, seen, prompt }, own, rows, first, stop) {
  let sum = 0;
  for (let index = 0; index < rows.length; index++) {
    const row = rows[index];
    const start = Math.max(first, firstVisible(prompt.layers.rowWindows[row], seen));
    for (let at = row * stride + start; at < row * stride + Math.min(stop, seen); at++) sum += held[at] * own[at];
  }
  return sum;
}

/** Such as "4 bits" or "2 to 8 bits". @param {Bits} bits */
export function bitsInWords({ own, fewest, most, averaged }) {
  if (averaged) return `about ${+most.toFixed(1)} bits`;
  return fewest === most ? `${most} bits` : `${fewest} ${own ? "to" : "and"} ${most} bits`;
}
