// All the runs of one prompt and one set of lanes, at different ratios, and which of them the slider shows.

import { least, range, toPercent } from "../lib/numbers.js";
import { Layers } from "./layers.js";
import { Preview } from "./masks.js";
import { Run } from "./run.js";

/**
 * What one card shows.
 * @typedef {object} Column
 * @property {number} index
 * @property {string} name
 * @property {Lane} lane whose answer is shown
 * @property {number} written how many tokens it had when this was made
 * @property {boolean} streaming whether more were to come
 * @property {boolean} exact whether that answer is for the slider's ratio
 * @property {number | null} previewed the slider's percent, if the mask and the size are a preview for it
 * @property {Mask} mask
 * @property {number | null} size
 */

export class Comparison {
  /** The run that was last asked for, unless the slider has left it for good. @type {Run | null} */
  current = null;
  /** Whether the slider moves that run while it writes. One that only fills a gap between answered ratios keeps its ratio. */
  steered;
  /** Runs that kept one ratio to their end. @type {Map<number | null, Run>} */
  runs = new Map();
  /** The ratios at which the server means to answer. @type {{ratios: number[], note: string}} */
  planned = { ratios: [], note: "" };
  /** The comparisons of further questions to the same caches. @type {Map<FollowUp, Comparison>} */
  followUps = new Map();
  /** By ratio, the count over all those questions, and the verdicts that it counts.
   * @type {Map<number | null, {verdicts: (Verdict | null)[], tally: Tally}>} */
  tallies = new Map();
  /** Goes up with each run that enters `runs`. */
  finishedRuns = 0;
  /** By column. @type {(Preview | null)[]} */
  previews = [];
  /** By column. @type {(BudgetSearch | null)[]} */
  searches = [];
  /** @type {Prompt | null} */
  #prompt = null;

  /**
   * @param {Draft} inputs the form from which its request was made @param {string | null} file if it was opened
   * @param {Comparison | null} first for a follow-up, the comparison of the form's own question
   */
  constructor(inputs, file = null, first = null) {
    this.inputs = inputs;
    this.file = file;
    this.first = first;
    this.steered = !first;
  }

  /** @param {ComparisonMessage} message @param {Run["origin"]} origin */
  receive(message, origin) {
    if (message.type === "prompt") {
      this.#prompt = { ...message, layers: new Layers(message.layer_heads, message.windows) };
    } else if (message.type === "slider_ratios") {
      this.planned = message;
    } else if (message.type === "start") {
      this.#begin(new Run(this.prompt, message, origin, this.prompt.request.ratio_changes));
    } else if (message.type === "slider_run") {
      const [start, ...rest] = message.messages;
      const run = new Run(this.prompt, /** @type {StartMessage} */ (start), origin, []);
      rest.forEach((one) => run.receive(one));
      this.#borrow(run);
      this.#keep(run);
    } else if (this.current) {
      this.current.receive(message);
      this.#keep(this.current);
    }
  }

  /** All that it holds, with `run` as the one that was asked for. @param {Run} run @returns {ComparisonMessage[]} */
  messagesFrom(run) {
    const { layers, ...prompt } = this.prompt;
    const previews = this.first ? [] : this.previews;
    const lanes = run.start.lanes.map((lane, at) => ({
      ...lane,
      preview: previews[at]?.packed ?? null,
      plot: this.searches[at],
    }));
    const others = this.answered.flatMap((ratio) => this.runs.get(ratio) ?? []).filter((other) => other !== run);
    return [
      { ...prompt, request: run.request },
      { ...this.planned, type: "slider_ratios" },
      { ...run.start, lanes },
      ...run.messages.slice(1),
      ...others.map(({ messages }) => ({ type: /** @type {const} */ ("slider_run"), messages })),
    ];
  }

  /** The errors of a lane that the slider does not move are sent only once. @param {Run} run */
  #borrow(run) {
    const source = (this.first ?? this).nearest(
      0,
      (other) => other.whole && other !== run && other.context === run.context,
    );
    for (const { start, index } of run.lanes) {
      if (!start.movable) start.error ??= source?.laneIn(run.start.columns[index])?.start.error ?? null;
    }
  }

  get prompt() {
    if (!this.#prompt) throw new Error("The run's first message is missing.");
    return this.#prompt;
  }

  /** @param {Run} run */
  #begin(run) {
    this.#borrow(run);
    this.current = run;
    this.previews = run.lanes.map(({ start }) => start.preview && new Preview(start.preview, run.prompt));
    this.searches = run.lanes.map(({ start }) => start.plot);
    for (const lane of run.lanes) lane.start.preview = null; // one copy serves every run
    const { first } = this;
    if (first && `${first.prompt.context_ids}` === `${run.prompt.context_ids}`) {
      [this.previews, this.searches] = [first.previews, first.searches]; // and every question
    }
  }

  /** @param {Run} run */
  #keep(run) {
    if (!run.finished || run.stopped || run.request.ratio_changes.length) return;
    if (!run.whole && this.runs.get(run.ratio)?.whole) return;
    this.runs.set(run.ratio, run);
    this.finishedRuns++;
  }

  /** The run in which every lane answered at one ratio, from its first token to its last. @param {number | null} ratio */
  answerAt(ratio) {
    const run = this.runs.get(ratio) ?? this.runs.get(null);
    return run?.whole ? run : null;
  }

  /** A run that was stopped or moved is no answer for any one ratio. Once the slider leaves it, proper ones take over. */
  leaveCurrent() {
    const { current } = this;
    const others = [...this.runs.values()].some((run) => run.whole);
    if (current && !current.streaming && !this.file && others) this.current = null;
  }

  /** The ratios that it has real answers for, in order. */
  get answered() {
    return [...this.runs.keys()].filter((ratio) => ratio !== null).sort((one, other) => one - other);
  }

  get #all() {
    return [...(this.current ? [this.current] : []), ...this.runs.values()];
  }

  /** Where the context holds the answer. */
  get place() {
    return this.#all.find((run) => run.verdict?.place)?.verdict?.place ?? null;
  }

  /** What the maps span. New axes cost a whole redraw, so it is the same for every run, and grows in jumps. */
  get positions() {
    /** @param {Run} run */
    const reach = (run) => Math.min(run.limit, Math.max(run.streaming ? 64 : 16, 2 ** Math.ceil(Math.log2(run.steps))));
    return this.prompt.pieces.length + Math.max(...this.#all.map(reach)) - 1;
  }

  /** The nearest run to a ratio, among those that `suit`. @param {number} ratio @param {(run: Run) => unknown} suits */
  nearest(ratio, suits) {
    /** @param {Run} run */
    const distance = (run) => {
      // A run that the slider moved halfway gives way to that ratio's own.
      if (this.#answers(run, ratio)) return run.scripted || run.stopped ? -2 : -1;
      return Math.abs((run.ratio ?? ratio) - ratio) + (run.stopped || run.streaming ? 1 : 0);
    };
    return least(this.#all.filter(suits), distance);
  }

  /** Whether a run is what the slider at `ratio` asks for. One that a lane left before a move reached it is not.
   * @param {Run} run @param {number} ratio */
  #answers(run, ratio) {
    if (run.ratio === null) return true;
    const reachedAll = run.lanes.every((lane) => !lane.start.movable || lane.ratio === ratio);
    return run.ratio === ratio && (reachedAll || run.scripted || run.stopped);
  }

  /** What the page shows with the slider at `ratio`. @param {number} ratio */
  at(ratio) {
    const run = this.current?.streaming && this.steered ? this.current : this.nearest(ratio, () => true);
    if (!run) return null;
    const columns = range(this.prompt.names.length).map((index) => this.#column(run, index, ratio));
    return { run, columns, exact: columns.every((column) => column.exact) };
  }

  /** @param {Run} run @param {number} index @param {number} ratio @returns {Column} */
  #column(run, index, ratio) {
    const lane = /** @type {Lane} */ (run.laneIn(index) ?? this.nearest(ratio, (other) => other.whole)?.laneIn(index));
    const exact = !lane.start.movable || lane.ratio === ratio || this.#answers(lane.run, ratio);
    const percent = toPercent(ratio);
    const preview = exact || !Number.isInteger(percent) ? null : this.previews[index];
    return {
      index,
      name: this.prompt.names[index],
      lane,
      written: lane.tokens.length,
      streaming: lane.run.streaming,
      exact,
      previewed: preview ? percent : null,
      get mask() {
        return preview ? preview.mask(percent) : lane.mask;
      },
      size: preview ? (preview.packed.sizes?.[percent] ?? null) : lane.start.size,
    };
  }
}
