// A run as the browser holds it. Masks are flat [layer, head, position] arrays of 0 and 1.

import { unpack, unpackBits } from "./bytes.js";

export class Lane {
  tokens = [];
  previewed = null; // the slider's percent, while it is not the ratio that this lane ran with

  constructor(run, spec, { kept, preview, details, plot }) {
    Object.assign(this, { run, spec, kept, details, plot, ratio: spec.ratio });
    this.strategy = run.drawing.strategies[spec.strategy] ?? { title: spec.strategy, options: [] };
    this.bits = optionOf(spec, this.strategy, "bits");
    this.preview = preview && {
      rank: unpack(preview.rank, Uint16Array),
      counts: unpack(preview.counts, Uint16Array),
      bytes: preview.bytes,
    };
    this.held = new Uint8Array(run.rows * run.end).fill(1); // positions still to come count as held
    for (let at = 0; at < run.rows; at++) this.held.set(kept.subarray(at * run.context, (at + 1) * run.context), at * run.end);
    this.achieved = kept.length ? 1 - total(kept) / kept.length : 0;
    this.missing = kept.length - total(kept);
  }

  get movable() {
    return follows(this.spec, this.strategy);
  }

  /** Tokens that the cache has read. The newest is not among them. */
  get seen() {
    return this.tokens.length ? this.run.pieces.length + this.tokens.length - 1 : this.run.context;
  }

  flip(entries) {
    for (const at of entries) this.missing += (this.held[at] ^= 1) ? -1 : 1;
  }

  /** What to draw: the cache as it is, or as the slider's ratio would start it. Rows of `held` are `stride` long. */
  get mask() {
    const { rows, context, end } = this.run;
    if (this.previewed === null) {
      const { held, kept, seen, achieved } = this;
      return { held, kept, stride: end, seen, achieved, bytes: this.tokens.at(-1)?.bytes };
    }
    if (this.cached?.percent !== this.previewed) {
      const { rank, counts, bytes } = this.preview;
      const percent = this.previewed;
      const own = counts.subarray(percent * rows, (percent + 1) * rows);
      const kept = new Uint8Array(rows * context);
      for (let row = 0; row < rows; row++) {
        for (let at = row * context, count = own[row]; at < (row + 1) * context; at++) kept[at] = (rank[at] - count) >>> 31; // rank < count, with no branch
      }
      const achieved = 1 - total(own) / kept.length;
      this.cached = { percent, held: kept, kept, stride: context, seen: context, achieved, bytes: bytes[percent] };
    }
    return this.cached;
  }

  /** Held entries before this position are quantised. */
  packedBefore(seen) {
    return this.bits ? seen - (seen % this.run.drawing.group) : 0;
  }

  label(position) {
    const { pieces, labels } = this.run;
    return (position < pieces.length ? (labels[position] ?? pieces[position]) : this.tokens[position - pieces.length]?.label) ?? "";
  }
}

export class Run {
  changes = new Map(); // new token's index → the ratio that took effect there
  report = null; // once finished; without the masks

  /** `start` is the server's first message, with each lane's `kept` unpacked. */
  constructor(start, drawing) {
    Object.assign(this, start, { drawing, rows: start.layers * start.heads });
    this.lanes = start.lanes.map((lane, index) => new Lane(this, start.request.lanes[index], lane));
  }

  static begin(start, drawing) {
    const length = start.layers * start.heads * start.context;
    return new Run({ ...start, lanes: start.lanes.map((lane) => ({ ...lane, kept: unpackBits(lane.kept, length) })) }, drawing);
  }

  get steps() {
    return Math.max(...this.lanes.map((lane) => lane.tokens.length));
  }

  get limit() {
    return this.request.forced_ids?.length ?? this.request.max_new_tokens;
  }

  /** What the axes span. While streaming they grow in jumps, because new axes cost a whole redraw. */
  get extent() {
    const steps = this.report ? this.steps : Math.min(this.limit, 64 * 2 ** Math.max(0, Math.ceil(Math.log2(this.steps / 64))));
    return { steps, positions: this.pieces.length + steps - 1 };
  }

  step({ ratio, tokens }) {
    if (ratio !== null) this.changes.set(this.steps, ratio);
    for (const { lane: index, flips, attention, ...token } of tokens) {
      const lane = this.lanes[index];
      if (ratio !== null && lane.movable) lane.ratio = ratio;
      lane.flip(unpack(flips, Int32Array));
      lane.tokens.push({ ...token, attention: unpack(attention) });
    }
  }

  /** Let the masks follow the slider. Returns whether any lane now shows a ratio that it did not run with. */
  previewAt(percent) {
    for (const lane of this.lanes) {
      lane.previewed = lane.preview && percent !== null && percent / 100 !== lane.ratio ? percent : null;
    }
    return this.lanes.some((lane) => lane.previewed !== null);
  }
}

export const optionOf = (spec, strategy, name) => spec.options[name] ?? strategy.options.find((one) => one.name === name)?.default;

/** Whether the slider sets a requested lane's ratio. */
export const follows = (spec, strategy) => evicts(spec, strategy) && !spec.pinned && spec.budget == null;
export const evicts = (spec, strategy) => Boolean(strategy?.evicts) && !spec.options.profile;

function total(array) {
  let sum = 0;
  for (let at = 0; at < array.length; at++) sum += array[at];
  return sum;
}
