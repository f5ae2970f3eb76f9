// Changes to the draft. Whatever replaces typed text can be undone.

import { listed } from "../lib/format.js";
import { exampleIn, isUntouched } from "../state/derived.js";
import { FIELD_NAMES, fromRequest } from "../state/draft.js";

const MOST_REPLACED = 8;

/** What an example's draft is, with the fields that only suit its own text marked as borrowed.
 * @param {number} index @param {Settings} settings @returns {Draft} */
export function exampleDraft(index, settings) {
  const draft = fromRequest(settings.examples[index].request, settings);
  const plain = plainFields(settings);
  const names = /** @type {(keyof typeof plain)[]} */ (Object.keys(plain));
  return { ...draft, borrowed: names.filter((name) => draft[name] !== plain[name]) };
}

/** @param {Settings} settings */
function plainFields(settings) {
  return {
    answer_prefix: "",
    expected: "",
    ignore_eos: false,
    max_new_tokens: `${settings.numbers.max_new_tokens.default}`,
  };
}

export class Editing {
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
    this.edit({ lanes: lanes.with(index, { ...lanes[index], ...changes }) });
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

  /** The present draft and its results, unless it is only an example. */
  #worthKeeping() {
    const { state, settings } = this.store;
    return isUntouched(state.draft, settings, true) ? [] : [{ draft: state.draft, comparison: state.comparison }];
  }

  /** The draft with `changes`, and without what they make wrong. @param {Partial<Draft>} changes */
  #withChanges(changes) {
    const { state, settings } = this.store;
    const draft = { ...state.draft, ...changes, borrowed: state.draft.borrowed.filter((name) => !(name in changes)) };
    if (exampleIn(state.draft, settings) >= 0 && exampleIn(draft, settings) < 0) this.store.say("input"); // its note
    const hadIds = draft.context_ids || draft.question_ids || draft.forced_ids;
    if ("context" in changes || "model" in changes) draft.context_ids = null;
    if ("question" in changes || "model" in changes) draft.question_ids = null;
    if ("model" in changes) draft.forced_ids = null;
    if ("model" in changes && hadIds) this.store.say("input", "Dropped the token ids, which were the other model's.");
    if (("context" in changes || "question" in changes) && draft.borrowed.length) {
      const plain = Object.entries(plainFields(settings)).filter(([name]) =>
        draft.borrowed.some((one) => one === name),
      );
      const texts = /** @type {const} */ (["expected", "answer_prefix"]).filter((name) =>
        draft.borrowed.includes(name),
      );
      if (texts.length)
        this.store.say(
          "input",
          `Cleared ${listed(texts.map((name) => FIELD_NAMES[name]))} that came with the example.`,
        );
      Object.assign(draft, Object.fromEntries(plain), { borrowed: [] });
    }
    return draft;
  }
}
