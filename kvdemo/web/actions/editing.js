// Changes to the draft. Whatever replaces typed text can be undone.

import { listed } from "../lib/format.js";
import { afterTextEdit, lanesAfter, markBorrowed } from "../state/borrowed.js";
import { exampleIn } from "../state/derived.js";
import { FIELD_NAMES, differences, fromForm, newLane } from "../state/draft.js";

const MOST_REPLACED = 8;
export const MOST_LANES = 4;

/** @param {number} index @param {Settings} settings */
export const exampleDraft = (index, settings) => markBorrowed(fromForm(settings.examples[index]), settings);

export class Editing {
  /** The options that each lane had under its earlier strategies. @type {WeakMap<LaneSpec, Record<string, LaneSpec["options"]>>} */
  #passed = new WeakMap();

  /** @param {Store} store */
  constructor(store) {
    this.store = store;
  }

  /** @param {Partial<Draft>} changes */
  edit(changes) {
    this.store.update({ draft: this.#withChanges(changes) });
  }

  /** @param {number} index @param {Partial<LaneSpec>} changes */
  editLane(index, changes) {
    const { lanes } = this.store.state.draft;
    const lane = { ...lanes[index], ...changes };
    this.#passed.set(lane, { ...this.#passed.get(lanes[index]), [lanes[index].strategy]: lanes[index].options });
    this.edit({ lanes: lanes.with(index, lane) });
  }

  /** Arrow keys pass through strategies on the way to another, so the lane's amount and their options are kept.
   * @param {number} index @param {string} strategy */
  chooseStrategy(index, strategy) {
    const { state, settings } = this.store;
    const { draft } = state;
    const lane = { ...draft.lanes[index], strategy, options: this.#passed.get(draft.lanes[index])?.[strategy] ?? {} };
    this.editLane(index, lanesAfter(draft, { ...draft, lanes: draft.lanes.with(index, lane) }, settings)[index]);
  }

  /** Unless a lane has it already. It takes the last one's place if there is no room. @param {string} strategy */
  addLane(strategy) {
    const { lanes } = this.store.state.draft;
    if (lanes.some((lane) => lane.strategy === strategy)) return;
    if (lanes.length < MOST_LANES) this.edit({ lanes: [...lanes, newLane(strategy)] });
    else this.overwrite({ lanes: lanes.with(MOST_LANES - 1, newLane(strategy)) });
  }

  /** Like `edit`, for changes that overwrite something: an upload, say. @param {Partial<Draft>} changes */
  overwrite(changes) {
    this.replace(this.#withChanges(changes));
  }

  /** @param {Draft} draft */
  replace(draft) {
    this.store.update({
      draft,
      replaced: [...this.store.state.replaced, ...this.#worthKeeping()].slice(-MOST_REPLACED),
    });
  }

  /** Bring the last replaced draft back, and return it. The present one goes to the far end, so that none is lost. */
  undo() {
    const { replaced } = this.store.state;
    const last = replaced.at(-1);
    if (last) this.store.update({ draft: last.draft, replaced: [...this.#worthKeeping(), ...replaced.slice(0, -1)] });
    return last;
  }

  /** The present draft and its results, unless it is only an example with other choices from the lists. */
  #worthKeeping() {
    const { state, settings } = this.store;
    const { draft, comparison } = state;
    const form = settings.examples[exampleIn(draft, settings)];
    if (!form || draft.followUps.length) return [{ draft, comparison }];
    const example = { ...fromForm(form), model: draft.model, dtype: draft.dtype, bySize: draft.bySize };
    const typedLanes = draft.lanes.some((lane) => isTuned(lane, example.lanes));
    return typedLanes || differences(example, draft, settings, () => null).length ? [{ draft, comparison }] : [];
  }

  /** The draft with `changes`, and without what they make wrong. @param {Partial<Draft>} changes */
  #withChanges(changes) {
    const { store } = this;
    const { state, settings } = store;
    const edited = { ...state.draft, ...changes, borrowed: state.draft.borrowed.filter((name) => !(name in changes)) };
    const draft = ["context", "question", "image"].some((name) => name in changes)
      ? afterTextEdit(edited, settings)
      : edited;
    if (exampleIn(draft, settings) !== exampleIn(state.draft, settings)) {
      if (!changes.lanes) draft.lanes = lanesAfter(state.draft, draft, settings);
      store.say("input", exampleIn(draft, settings) < 0 ? clearedNote(edited, draft) : "");
    }
    if ("model" in changes && (draft.context_ids || draft.question_ids || draft.forced_ids)) {
      store.say("input", "Dropped the token ids, which were the other model's.");
    }
    if ("context" in changes || "model" in changes) draft.context_ids = null;
    if ("question" in changes || "model" in changes) draft.question_ids = null;
    if ("model" in changes) draft.forced_ids = null;
    if (state.status.run?.state === "error") store.say("run"); // it was about other inputs
    if (state.status.link?.text) store.say("link");
    return draft;
  }
}

/** @param {Draft} before @param {Draft} after */
function clearedNote(before, after) {
  const names = /** @type {const} */ (["expected", "answer_prefix", "max_new_tokens"]);
  const gone = names.filter((name) => before.borrowed.includes(name) && !after.borrowed.includes(name));
  const words = [...gone.map((name) => FIELD_NAMES[name]), ...(before.lanes === after.lanes ? [] : ["its budgets"])];
  return words.length ? `Reset the example's settings: ${listed(words)}.` : "";
}

/** Whether a lane has options or an amount that the visitor gave it. @param {LaneSpec} lane @param {LaneSpec[]} given an example's */
function isTuned(lane, given) {
  /** @param {LaneSpec} one */
  const tuning = ({ options, budget, pinned, ratio, size }) =>
    JSON.stringify([options, budget, pinned && [ratio, size ?? null]]);
  return ![newLane(lane.strategy), ...given].some((other) => tuning(other) === tuning(lane));
}
