// One run, as the messages that it was sent. Live, recorded and saved runs all arrive this way.

import { unpackBits } from "../lib/bytes.js";
import { onSlider, total } from "../lib/numbers.js";
import { shareRemoved } from "./masks.js";

export class Lane {
  /** @type {TokenMessage[]} */
  tokens = [];
  /** One layer's attention, if a layer has been chosen. @type {import("./attention.js").AttentionSlice | null} */
  slice = null;
  /** @type {{mask: Mask, tokens: number} | null} */
  #unpacked = null;
  /** @type {Record<"peak" | "attention", Uint8Array[]>} */
  #rows = { peak: [], attention: [] };

  /** @param {Run} run @param {number} index @param {LaneStart} start */
  constructor(run, index, start) {
    this.run = run;
    this.index = index;
    this.start = start;
    /** The slider's ratio with which it wrote its newest token. */
    this.ratio = start.movable ? onSlider(run.start.ratio ?? 0) : null;
  }

  get result() {
    return this.run.finished?.results.lanes[this.index];
  }

  get judgement() {
    return this.run.verdict?.lanes[this.index];
  }

  /** Tokens that the cache has read. The newest is not among them. */
  get seen() {
    return this.tokens.length ? this.run.prompt.pieces.length + this.tokens.length - 1 : this.run.context;
  }

  /** A byte for each token and position. Empty if the run has none of that kind. @param {"peak" | "attention"} kind */
  rows(kind) {
    const rows = this.#rows[kind];
    for (let packed; (packed = this.tokens[rows.length]?.[kind]);) rows.push(Uint8Array.fromBase64(packed));
    return rows;
  }

  /** By position, the full cache's attention in the heads where this lane lacks it. @param {number} step */
  missed(step) {
    const pairs = new Int32Array(Uint8Array.fromBase64(this.tokens[step]?.missed ?? "").buffer);
    return new Map(Array.from({ length: pairs.length / 2 }, (_, at) => [pairs[2 * at], (pairs[2 * at + 1] - 1) / 254]));
  }

  get mask() {
    const unpacked = (this.#unpacked ??= { mask: this.#firstMask(), tokens: 0 });
    for (; unpacked.tokens < this.tokens.length; unpacked.tokens++) {
      for (const at of new Int32Array(Uint8Array.fromBase64(this.tokens[unpacked.tokens].flips).buffer))
        unpacked.mask.held[at] ^= 1;
    }
    unpacked.mask.seen = this.seen;
    return unpacked.mask;
  }

  /** Off the screen it holds only its messages: unpacked, a long context's masks would take gigabytes. */
  putAway() {
    this.#unpacked = this.slice = null;
    this.#rows = { peak: [], attention: [] };
  }

  /** @returns {Mask} */
  #firstMask() {
    const { prompt, context, start } = this.run;
    const { rows } = prompt.layers;
    const kept = unpackBits(this.start.kept, rows * context);
    const held = new Uint8Array(rows * start.end).fill(1); // positions still to come count as held
    for (let row = 0; row < rows; row++) held.set(kept.subarray(row * context, (row + 1) * context), row * start.end);
    const removed = shareRemoved(prompt, total(kept));
    return { prompt, kept, held, context, stride: start.end, seen: context, removed };
  }

  /** @param {number} position */
  label(position) {
    const { pieces, labels } = this.run.prompt;
    if (position < pieces.length) return labels[position] ?? pieces[position];
    return this.tokens[position - pieces.length]?.labels ?? "";
  }
}

export class Run {
  /** By the new token at which each took effect. @type {Map<number, number>} */
  changes = new Map();
  /** @type {FinishedMessage | null} */
  finished = null;
  /** Its messages ended before it did. */
  interrupted = false;
  /** Its ratio has changed, if at all, only as its request said it would. */
  scripted = true;

  /**
   * @param {Prompt} prompt @param {StartMessage} start @param {"live" | "recorded" | "saved"} origin
   * @param {RatioChange[]} script the changes of ratio that its request asks for
   */
  constructor(prompt, start, origin, script) {
    this.prompt = prompt;
    this.start = start;
    this.origin = origin;
    this.script = script;
    /** @type {RunMessage[]} */
    this.messages = [start];
    this.context = prompt.context_ids.length;
    this.lanes = start.lanes.map((lane, index) => new Lane(this, index, lane));
    /** Where it leaves the slider; null if no lane follows the slider. */
    this.ratio = start.ratio === null ? null : onSlider(script.at(-1)?.ratio ?? start.ratio);
  }

  /** @param {RunMessage} message */
  receive(message) {
    this.messages.push(message);
    if (message.type === "finished") this.finished = message;
    if (message.type !== "step") return;
    if (message.ratio !== null) this.#move(message.ratio, message.tokens);
    for (const token of message.tokens) this.lanes[token.lane].tokens.push(token);
  }

  /** @param {number} ratio @param {TokenMessage[]} tokens */
  #move(ratio, tokens) {
    const { steps } = this;
    this.changes.set(steps, ratio);
    for (const lane of tokens.map((token) => this.lanes[token.lane]))
      if (lane.start.movable) lane.ratio = onSlider(ratio);
    if (this.script.some((change) => change.step === steps && change.ratio === ratio)) return;
    this.scripted = false;
    this.ratio = onSlider(ratio);
  }

  /** The request that made it. @returns {RunRequest} */
  get request() {
    const ratio_changes = this.finished?.ratio_changes ?? this.script;
    return { ...this.prompt.request, lanes: this.start.lanes.map((lane) => lane.spec), ratio_changes };
  }

  get verdict() {
    return this.finished?.verdict ?? null;
  }

  get steps() {
    return Math.max(...this.lanes.map((lane) => lane.tokens.length));
  }

  get limit() {
    return this.prompt.request.forced_ids?.length ?? this.prompt.request.max_new_tokens;
  }

  get streaming() {
    return !this.finished && !this.interrupted;
  }

  get stopped() {
    return this.interrupted || this.lanes.some((lane) => lane.result?.finish === "stopped");
  }

  /** Whether it has all of the comparison's lanes. */
  get whole() {
    return this.lanes.length === this.prompt.names.length;
  }

  /** A request that writes the same tokens. For a stopped run that is a shorter one. @returns {RunRequest} */
  get replay() {
    const { request, steps } = this;
    if (!this.stopped) return request;
    return {
      ...request,
      max_new_tokens: steps,
      forced_ids: request.forced_ids?.slice(0, steps) ?? null,
      ratio_changes: request.ratio_changes.filter((change) => change.step < steps),
    };
  }

  /** @param {number} column @returns {Lane | undefined} */
  laneIn(column) {
    return this.lanes[this.start.columns.indexOf(column)];
  }
}
