// One run, built from its messages. Live, earlier and saved runs all arrive this way.

import { unpack, unpackBits } from "../lib/bytes.js";
import { onSlider, total } from "../lib/numbers.js";
import { hasSize, sliderOf } from "../state/draft.js";
import { shareRemoved } from "./masks.js";

/** @typedef {Omit<TokenMessage, "lane" | "flips" | "attention"> & {attention: Uint8Array | null}} Token */

export class Lane {
  /** @type {Token[]} */
  tokens = [];
  /** One layer's attention, if a layer has been chosen. @type {import("./attention_slice.js").AttentionSlice | null} */
  slice = null;
  /** For each token, the entries that left or came back. @type {string[]} */
  #flips = [];
  /** @type {{mask: Mask, tokens: number} | null} */
  #unpacked = null;

  /** @param {Run} run @param {number} index @param {LaneStart} start */
  constructor(run, index, start) {
    this.run = run;
    this.index = index;
    this.start = start;
    /** The ratio with which it wrote its newest token. */
    this.ratio = sliderOf(start.spec) && onSlider(sliderOf(start.spec) ?? 0);
  }

  /** @param {TokenMessage} message */
  add({ lane, flips, attention, ...token }) {
    this.#flips.push(flips);
    this.tokens.push({ ...token, attention: attention === null ? null : unpack(attention) });
  }

  get result() {
    return this.run.results?.lanes[this.index];
  }

  /** Tokens that the cache has read. The newest is not among them. */
  get seen() {
    return this.tokens.length ? this.run.prompt.pieces.length + this.tokens.length - 1 : this.run.context;
  }

  get mask() {
    const unpacked = (this.#unpacked ??= { mask: this.#firstMask(), tokens: 0 });
    for (; unpacked.tokens < this.tokens.length; unpacked.tokens++) {
      for (const at of new Int32Array(unpack(this.#flips[unpacked.tokens]).buffer)) unpacked.mask.held[at] ^= 1;
    }
    unpacked.mask.seen = this.seen;
    return unpacked.mask;
  }

  /** Off the screen it holds only bits: unpacked, the masks of a long context's ladder would take gigabytes. */
  putAway() {
    this.#unpacked = this.slice = null;
  }

  /** @returns {Mask} */
  #firstMask() {
    const { prompt, rows, context, end } = this.run;
    const kept = unpackBits(this.start.kept, rows * context);
    const held = new Uint8Array(rows * end).fill(1); // positions still to come count as held
    for (let row = 0; row < rows; row++) held.set(kept.subarray(row * context, (row + 1) * context), row * end);
    return { prompt, kept, held, context, stride: end, seen: context, removed: shareRemoved(prompt, total(kept)) };
  }

  /** @param {number} position */
  label(position) {
    const { pieces, labels } = this.run.prompt;
    if (position < pieces.length) return labels[position] ?? pieces[position];
    return this.tokens[position - pieces.length]?.label ?? "";
  }
}

export class Run {
  /** By the new token at which each took effect. @type {Map<number, number>} */
  changes = new Map();
  /** The report, less its prompt and masks. @type {Results | null} */
  results = null;
  /** @type {Verdict | null} */
  verdict = null;
  /** Its messages ended before it did. */
  interrupted = false;

  /**
   * @param {Prompt} prompt @param {StartMessage} start @param {"live" | "earlier" | "saved"} origin
   * @param {number[] | null} columns for a rung of the ladder, where each of its lanes stands on the page
   */
  constructor(prompt, start, origin, columns = null) {
    this.prompt = prompt;
    this.origin = origin;
    this.id = start.id;
    this.end = start.end;
    this.rows = prompt.layers.rows;
    this.context = prompt.context_ids.length;
    this.lanes = start.lanes.map((lane, index) => new Lane(this, index, lane));
    this.columns = columns ?? this.lanes.map((lane) => lane.index);
    const moves = columns ? [] : prompt.request.ratio_changes;
    /** The request that made it. @type {RunRequest} */
    this.request = { ...prompt.request, lanes: start.lanes.map((lane) => lane.spec), ratio_changes: moves };
    /** Its ratio has changed, if at all, only as its request said it would. */
    this.scripted = true;
    const moving = this.lanes.find((lane) => lane.start.movable);
    this.bySize = moving ? hasSize(moving.start.spec) : false;
    /** Where it leaves the slider; null if no lane follows the slider. */
    this.ratio = moving ? onSlider(moves.at(-1)?.ratio ?? moving.ratio ?? 0) : null;
  }

  /** @param {RunMessage} message */
  receive(message) {
    if (message.type === "step") {
      const { ratio, tokens } = message;
      if (ratio !== null) this.#move(ratio, tokens);
      for (const token of tokens) this.lanes[token.lane].add(token);
    } else if (message.type === "finished") {
      this.results = message.results;
      this.verdict = message.verdict;
      this.request.ratio_changes = message.ratio_changes;
    }
  }

  /** @param {number} ratio @param {TokenMessage[]} tokens */
  #move(ratio, tokens) {
    const { steps } = this;
    this.changes.set(steps, ratio);
    for (const lane of tokens.map((token) => this.lanes[token.lane]))
      if (lane.start.movable) lane.ratio = onSlider(ratio);
    if (this.request.ratio_changes.some((change) => change.step === steps && change.ratio === ratio)) return;
    this.scripted = false;
    this.ratio = onSlider(ratio);
  }

  get steps() {
    return Math.max(...this.lanes.map((lane) => lane.tokens.length));
  }

  get limit() {
    return this.request.forced_ids?.length ?? this.request.max_new_tokens;
  }

  get streaming() {
    return !this.results && !this.interrupted;
  }

  get stopped() {
    return this.interrupted || this.lanes.some((lane) => lane.result?.finish === "stopped");
  }

  /** Whether it has all of the comparison's lanes. */
  get whole() {
    return this.lanes.length === this.prompt.request.lanes.length;
  }

  /** A request that writes the same tokens. For a stopped run that is a shorter one. @returns {RunRequest} */
  get replay() {
    const { request, steps } = this;
    if (!this.stopped) return request;
    const moves = request.ratio_changes.filter((change) => change.step < steps);
    return {
      ...request,
      max_new_tokens: steps,
      forced_ids: request.forced_ids?.slice(0, steps) ?? null,
      ratio_changes: moves,
    };
  }

  /** @param {number} column @returns {Lane | undefined} */
  laneIn(column) {
    return this.lanes[this.columns.indexOf(column)];
  }
}
