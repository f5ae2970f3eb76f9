// The prompt: examples, the model, the texts, uploads, and whatever else a loaded request carries.

import { button, fileButton, fill, h, row, setChoices, setText, setValue } from "../lib/dom.js";
import { exampleIn } from "../state/derived.js";
import { statusLine } from "./status.js";
import { tokenCount } from "./token_count.js";

const TEXTS = /** @type {const} */ ([
  ["context", "context", "Text", "Type, paste or upload a text"],
  ["question", "question", "Question", "Asked after the compression"],
  ["expected", "expected", "Expected answer", "Optional. Without it, one is suggested from the text."],
  ["answer_prefix", "prefix", "The answer starts with", "Optional"],
  ["system", "system", "System prompt", "Optional. One given here is never removed."],
]);
// Parts of a loaded request that no box shows, and the words on the button that drops each.
const UNSEEN = /** @type {const} */ ([
  ["context_ids", "Use the context's text, not its token ids", null],
  ["question_ids", "Use the question's text, not its token ids", null],
  ["forced_ids", "Stop forcing the answer's tokens", null],
  ["ratio_changes", "Drop the replayed slider move", []],
]);

/** @param {Store} store @param {Api} api @param {Editing} editing @param {import("../actions/opening.js").Opening} opening */
export function promptView(store, api, editing, opening) {
  const texts = TEXTS.map(([name, id, label, placeholder]) => {
    const box = h("textarea", {
      placeholder,
      dir: "auto",
      oninput: ({ target }) => editing.edit({ [name]: name === "system" ? target.value || null : target.value }),
    });
    store.watch(
      ({ draft }) => [draft[name]],
      ({ draft }) => setValue(box, draft[name] ?? ""),
    );
    return h("label", { id, class: "kv-text" }, h("span", {}, label), box);
  });
  const undo = button("", () => opening.undo(), { id: "undo", class: "kv-undo" });
  store.watch(
    ({ replaced, draft }) => [replaced, draft.context, draft.question],
    ({ replaced, draft }) => {
      const last = replaced.at(-1)?.draft ?? draft;
      const typed = exampleIn(last, store.settings) < 0 && TEXTS.some(([name]) => last[name] !== draft[name]);
      setText(undo, `Undo: bring back my ${typed ? "text" : "settings"}`);
      if (!replaced.length && document.activeElement === undo) texts[0].focus();
      undo.hidden = !replaced.length;
    },
  );
  const [context, question, ...optional] = texts;
  const files = row(tokenCount(store, api), ...uploads(store, api, editing), carried(store, editing));
  const main = [
    examples(store, opening),
    statusLine(store, "input"),
    undo,
    context,
    files,
    question,
    modelChoice(store, editing),
  ];
  return { main, optional };
}

/** Buttons, not a list: moving through a list with the keyboard would choose from it.
 * @param {Store} store @param {import("../actions/opening.js").Opening} opening */
function examples(store, opening) {
  const buttons = store.settings.examples.map(({ title, note }, index) =>
    button(title, () => opening.example(index), { title: note }),
  );
  store.watch(
    ({ draft }) => [exampleIn(draft, store.settings)],
    ({ draft }) => buttons.forEach((one, index) => (one.ariaPressed = `${index === exampleIn(draft, store.settings)}`)),
  );
  return h("div", { id: "example", class: "kv-row", role: "group", "aria-label": "Examples" }, buttons);
}

/** @param {Store} store @param {Editing} editing */
function modelChoice(store, editing) {
  const select = h("select", { id: "model", onchange: ({ target }) => editing.edit({ model: target.value }) });
  /** @type {[string, string][]} */
  const offered = store.settings.models.map(({ name, title }) => [name, title]);
  store.watch(
    ({ draft }) => [draft.model],
    ({ draft: { model } }) => {
      const known = offered.some(([name]) => name === model);
      setChoices(select, known ? offered : [...offered, [model, `${model} (not offered here)`]], model);
    },
  );
  return h("label", { class: "kv-text" }, h("span", {}, "Model"), select);
}

/** @param {Store} store @param {Api} api @param {Editing} editing */
function uploads(store, api, editing) {
  /** @param {string} kind @param {(content: string) => void} use */
  const take = (kind, use) => {
    return store.guard("input", async (/** @type {File} */ file) => {
      store.progress("input", `Reading ${file.name}`);
      const { content, warnings } = await api.upload(kind, file);
      use(content);
      store.say("input", [`Loaded ${file.name}.`, ...warnings].join(" "), warnings.length ? "error" : "done");
    });
  };
  const document = take("document", (context) => editing.overwrite({ context }));
  const picture = take("picture", (image) => editing.edit({ image }));
  return [
    fileButton("Upload a file", "upload-context", null, document),
    fileButton("Add a picture", "upload-picture", "image/*", picture),
  ];
}

/** @param {Store} store @param {Editing} editing */
function carried(store, editing) {
  const element = h("span", { class: "kv-row" });
  /** @param {Partial<Draft>} change */
  const drop = (change) => () => {
    editing.edit(change);
    document.getElementById("upload-picture-button")?.focus();
  };
  store.watch(
    ({ draft }) => [draft.image, draft.system === "", ...UNSEEN.map(([name]) => draft[name]?.length)],
    ({ draft }) => {
      const thumbnail = draft.image?.startsWith("data:image/") && h("img", { src: draft.image, alt: "The picture" });
      fill(
        element,
        draft.image &&
          button([thumbnail, "Remove the picture"], drop({ image: null }), { id: "remove-picture", class: "kv-chip" }),
        draft.system === "" && button("Use the template's own system prompt, not an empty one", drop({ system: null })),
        UNSEEN.filter(([name]) => draft[name]?.length).map(([name, words, empty]) =>
          button(words, drop({ [name]: empty })),
        ),
      );
    },
  );
  return element;
}
