// Keeps every run's verdict in step with its question's answer. The server judges the replies again; no model runs.

import { debounce } from "../lib/timers.js";
import { AnswerKey, answerKeys, judgedBy } from "../runs/answer_key.js";
import { asCompressed, tally } from "../runs/masks.js";
import { comparisonsOf } from "../runs/questions.js";
import { comparisonOnShow, onShow, questionOnShow } from "../state/derived.js";
import { expectedOf, lines } from "../state/draft.js";

const RUNS_AT_ONCE = 16;
const TYPING_PAUSE = 300; // milliseconds

/** Call it before any view is made, so that none takes a corrected answer for a change that outdates the runs.
 * @param {Store} store @param {Api} api */
export function keepJudging(store, api) {
  if (store.settings.static) return;
  const judging = new Judging(store, api);
  store.watch(
    ({ comparison, draft, revision }) => [comparison, draft, revision],
    () => judging.follow(),
  );
}

class Judging {
  #working = false;
  /** The key that each run was last sent to be judged by. @type {WeakMap<Run, string>} */
  #sent = new WeakMap();

  /** @param {Store} store @param {Api} api */
  constructor(store, api) {
    this.store = store;
    this.api = api;
  }

  follow() {
    if (this.#takeExpected()) this.#afterTyping();
    else if (!this.#afterTyping.waiting) this.#catchUp();
  }

  #afterTyping = debounce(() => this.#catchUp(), TYPING_PAUSE);

  /** Each question that has a run, the one on show first. */
  get #questions() {
    const { comparison: first, draft } = this.store.state;
    const all = first ? [comparisonOnShow(this.store), ...comparisonsOf(first, draft.followUps)] : [];
    return [...new Set(all)].flatMap((one) => (one && runsOf(one).length ? one : []));
  }

  /** Give each question's key what the form says. Returns whether that has changed one. */
  #takeExpected() {
    const { comparison: first, draft } = this.store.state;
    if (!first) return false;
    const sameQuestion = /** @type {const} */ (["context", "question", "image"]).every(
      (name) => first.inputs[name] === draft[name],
    );
    if (sameQuestion && first.inputs.expected !== draft.expected) {
      first.inputs = { ...first.inputs, expected: draft.expected };
    }
    const typed = [first.inputs, ...draft.followUps].map(({ expected }) => expected);
    const changed = comparisonsOf(first, draft.followUps).map((comparison, at) => {
      if (!comparison) return false;
      const known = answerKeys.get(comparison);
      const [key, before] = [known ?? new AnswerKey(), known?.expected ?? typed[at]];
      answerKeys.set(comparison, Object.assign(key, { expected: typed[at] }));
      return before !== typed[at];
    });
    return changed.includes(true);
  }

  async #catchUp() {
    for (const comparison of this.#questions) this.#search(comparison);
    if (this.#working) return;
    this.#working = true;
    for (let next; (next = this.#questions.find((one) => this.#behind(one).length));) await this.#judge(next);
    this.#working = false;
  }

  /** Ask the server for a suggestion, once for each question. @param {Comparison} comparison */
  async #search(comparison) {
    const [key, [run]] = [keyOf(comparison), runsOf(comparison)];
    if (key.found !== undefined || key.searching || key.declined || lines(key.expected).length) return;
    // A saved or recorded run may have brought its own, or need none.
    key.found = run.finished?.results.suggested ?? (run.verdict?.caveat === "open-ended" ? null : undefined);
    if (key.found !== undefined) return queueMicrotask(() => this.store.revise());
    key.searching = true;
    queueMicrotask(() => this.store.revise());
    const reply = await this.api
      .call("find_answer", { request: requestOf(run, "") })
      .catch((/** @type {Error} */ error) => ({ answer: null, failure: error.message }));
    Object.assign(key, { searching: false, found: reply.answer, failure: reply.failure });
    this.store.revise();
  }

  /** Its finished runs whose verdicts go by another answer. @param {Comparison} comparison */
  #behind(comparison) {
    const { id } = keyOf(comparison);
    return runsOf(comparison).filter((run) => run.verdict && (this.#sent.get(run) ?? judgedBy(run.verdict)) !== id);
  }

  /** @param {Comparison} comparison */
  async #judge(comparison) {
    const [key, runs] = [keyOf(comparison), this.#behind(comparison).slice(0, RUNS_AT_ONCE)];
    const [{ id, expected, suggested }, [{ prompt, context }]] = [key, runs];
    const question = {
      request: requestOf(runs[0], expected),
      suggested,
      pieces: prompt.pieces,
      context_tokens: context,
    };
    for (const run of runs) this.#sent.set(run, id);
    try {
      const place = await this.api.call("place", question);
      const verdicts = await this.api.call("judge", {
        ...question,
        runs: runs.map((run) => this.#summary(run, place)),
      });
      runs.forEach((run, at) => {
        // In the messages themselves, so that a saved report and an export have them too.
        const finished = /** @type {FinishedMessage} */ (run.finished);
        finished.verdict = verdicts[at];
        finished.results = { ...finished.results, suggested };
        run.prompt.request = { ...run.prompt.request, expected: question.request.expected };
      });
      if (expected || suggested) key.failure = "";
      comparison.finishedRuns++;
    } catch (error) {
      key.failure = `The replies were not judged again. ${/** @type {Error} */ (error).message}`;
    }
    this.store.revise();
  }

  /** @param {Run} run @param {Place | null} place */
  #summary(run, place) {
    const shown = onShow(this.store)?.columns.map(({ lane }) => lane);
    /** @param {Lane} lane */
    const placeKept = (lane) => {
      const share = place && Math.min(shareHeld(asCompressed(lane.mask), place), shareHeld(lane.mask, place));
      if (!shown?.includes(lane)) lane.putAway();
      return share;
    };
    return {
      specs: run.request.lanes,
      ratio_changes: run.request.ratio_changes,
      names: run.start.columns.map((column) => run.prompt.names[column]),
      lanes: run.finished?.results.lanes,
      place_kept: run.lanes.map(placeKept),
    };
  }
}

/**
 * Judge the question on show by other words. With none, it is judged by no answer, and with null by the suggestion.
 * @param {Store} store @param {string | null} words
 */
export function correctAnswer(store, words) {
  const [comparison, { draft }, at] = [comparisonOnShow(store), store.state, questionOnShow(store)];
  const key = comparison && answerKeys.get(comparison);
  if (!key) return;
  key.declined = words !== null && !words.trim();
  const expected = words ?? "";
  if (at) draft.followUps[at - 1].expected = expected; // in place, as its answers are filed under that object
  // As a borrowed field, the first question's goes when the text or the question is edited.
  const borrowed = [...draft.borrowed.filter((name) => name !== "expected"), ...(expected ? ["expected"] : [])];
  const change = at ? { followUps: [...draft.followUps] } : { expected, borrowed };
  store.revise({ draft: /** @type {Draft} */ ({ ...draft, ...change }) });
}

/** @param {Comparison} comparison */
const keyOf = (comparison) => /** @type {AnswerKey} */ (answerKeys.get(comparison));

/** @param {Comparison} comparison @returns {Run[]} */
const runsOf = ({ current, runs }) => [...new Set([current ?? [], ...runs.values()].flat())];

/** The server needs to know that there is a picture, but not what it shows. @param {Run} run @param {string} expected */
const requestOf = ({ request }, expected) => ({
  ...request,
  image: request.image && "a picture",
  expected: expectedOf(expected),
});

/** @param {Mask} mask @param {Place} place */
function shareHeld(mask, { start, stop }) {
  const { all, now } = tally(mask, mask.prompt.layers.rowsOf(null, null), start, stop);
  return all ? now / all : 0;
}
