// Under the answers: the box for another question, and the table of all questions so far.

import { hasLiveCaches } from "../actions/asking.js";
import { button, h, setText, setValue } from "../lib/dom.js";
import { listed } from "../lib/format.js";
import { staleInputs } from "../state/derived.js";
import { questionTable } from "./question_table.js";
import { statusLine } from "./status.js";

const BOXES = /** @type {const} */ ([
  ["question", "follow-up-question", "Ask all lanes another question", "A cache can be lucky once. Enter sends."],
  ["expected", "follow-up-expected", "Its expected answer", "Optional"],
]);

/** @param {Store} store @param {Asking} asking */
export function followUpView(store, asking) {
  /** @param {KeyboardEvent} event */
  function onkeydown(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    asking.submit();
  }
  const boxes = BOXES.map(([name, id, label, placeholder]) => {
    const box = h("textarea", {
      placeholder,
      rows: 1,
      dir: "auto",
      enterkeyhint: "send",
      onkeydown,
      oninput: ({ target }) => {
        store.update({ typedFollowUp: { ...store.state.typedFollowUp, [name]: target.value } });
        if (store.state.status.ask?.state === "error") store.say("ask");
      },
    });
    store.watch(
      ({ typedFollowUp }) => [typedFollowUp[name]],
      ({ typedFollowUp }) => setValue(box, typedFollowUp[name]),
    );
    return h("label", { id, class: "kv-text" }, h("span", {}, label), box);
  });
  const note = h("p", { class: "kv-hint", id: "follow-up-note" });
  const element = h(
    "section",
    { id: "follow-up", class: "kv-box", "aria-label": "Follow-up questions" },
    h("div", { class: "kv-ask" }, boxes, button("Ask", asking.submit, { id: "ask", class: "kv-primary" })),
    note,
    statusLine(store, "ask"),
    questionTable(store, asking),
  );
  store.watch(
    ({ comparison, draft, typedFollowUp }) => [comparison, draft, typedFollowUp],
    ({ comparison, draft, typedFollowUp }) => {
      const inUse = draft.followUps.length || typedFollowUp.question || element.contains(document.activeElement);
      element.hidden = !comparison && !inUse;
      setText(note, whatAskingDoes(store));
    },
  );
  return element;
}

/** Where it does more than read a question. @param {Store} store */
function whatAskingDoes(store) {
  const { comparison, draft } = store.state;
  const changed = staleInputs(store);
  if (changed.length)
    return `You have changed ${listed(changed)}, so asking runs the form first and starts a new count.`;
  if (!comparison) return "Asking runs the form first.";
  if (!hasLiveCaches(store)) return "A report holds no caches, so asking compresses again and repeats its questions.";
  if (!draft.question_visible) return "";
  return "The question is compressed with the context (see More settings), so each question compresses again, into other caches.";
}
