// The answer's length, how its tokens are drawn, and the request's switches.

import { field, h, numberInput, setChoices, setValue, typed } from "../lib/dom.js";
import { NUMBER_LABELS } from "../state/draft.js";

const NUMBERS = /** @type {const} */ ([
  ["max_new_tokens", "new-tokens", "the longest answer"],
  ["temperature", "temperature", "0 takes the likeliest token"],
  ["top_p", "top-p", "1 allows every token"],
  ["seed", "seed", "lanes share their draws"],
]);
const SWITCHES = /** @type {const} */ ([
  ["question_visible", "Compress the question with the context"],
  ["thinking", "Let the model think first"],
  ["ignore_eos", "Go on past the end of the answer"],
  ["drift", "Measure drift"],
]);

/** @param {Store} store @param {Editing} editing */
export function samplingView(store, editing) {
  const numbers = NUMBERS.map(([name, id, help]) => {
    const input = numberInput({ id });
    input.addEventListener("input", () => editing.edit({ [name]: typed(input) }));
    store.watch(
      ({ draft }) => [draft[name]],
      ({ draft }) => setValue(input, draft[name]),
    );
    return field([NUMBER_LABELS[name], h("small", {}, help)], input);
  });
  const switches = SWITCHES.map(([name, label]) => {
    const input = h("input", {
      type: "checkbox",
      id: name,
      onchange: ({ target }) => editing.edit({ [name]: target.checked }),
    });
    const element = h("label", { class: "kv-field" }, input, label);
    store.watch(
      ({ draft, thinker }) => [draft[name], draft.model, thinker],
      ({ draft, thinker }) => {
        input.checked = draft[name];
        element.hidden = name === "thinking" && !draft.thinking && thinker !== draft.model;
      },
    );
    return element;
  });
  return [...numbers, precisionChoice(store, editing), ...switches];
}

/** @param {Store} store @param {Editing} editing */
function precisionChoice(store, editing) {
  const [usual, ...others] = store.settings.precisions;
  const select = h("select", { id: "dtype", onchange: ({ target }) => editing.edit({ dtype: target.value || null }) });
  store.watch(
    ({ draft }) => [draft.dtype],
    ({ draft }) => {
      const chosen = draft.dtype === usual ? "" : (draft.dtype ?? "");
      /** @type {[string, string][]} */
      const choices = [["", usual]];
      for (const name of others) choices.push([name, name]);
      if (chosen && !others.includes(chosen)) choices.push([chosen, `${chosen} (not offered here)`]);
      setChoices(select, choices, chosen);
    },
  );
  return field(["Precision", h("small", {}, "of the model, in every lane")], select);
}
