// Next to the verdict: the answer that it goes by, in a box that corrects it.

import { correctAnswer } from "../actions/judging.js";
import { button, h, setText, setValue } from "../lib/dom.js";
import { answerKeys } from "../runs/answer_key.js";
import { comparisonOnShow, onShow, resultsAndInputs, staleInputs } from "../state/derived.js";
import { onSelectingInForm } from "./text_selection.js";

/** @param {Store} store */
export function answerKeyView(store) {
  /** Whether the visitor has typed since the box took the focus. A suggestion that arrives must not replace that. */
  let typing = false;
  const box = h("textarea", {
    id: "answer-key",
    rows: 1,
    dir: "auto",
    placeholder: "none",
    spellcheck: "false",
    enterkeyhint: "done",
    "aria-describedby": "answer-key-note",
    oninput: () => {
      typing = true;
      correctAnswer(store, box.value);
    },
    onblur: () => (typing = false),
    onkeydown: (event) => event.key === "Enter" && !event.shiftKey && !event.isComposing && event.preventDefault(),
  });
  const note = h("span", { id: "answer-key-note" });
  const back = button("", () => (correctAnswer(store, null), box.focus()), { id: "use-suggestion", class: "kv-link" });
  let selected = "";
  const use = button("", () => (correctAnswer(store, selected), offer(""), box.focus()), {
    id: "use-selection",
    class: "kv-link",
    hidden: true,
  });
  /** @param {string} words */
  function offer(words) {
    use.hidden = !(selected = words) || box.readOnly;
    setText(use, `Use “${words}” as the answer`);
  }
  onSelectingInForm(offer);
  store.watch(
    ({ comparison }) => [comparison],
    () => offer(""),
  );
  const element = h("p", { class: "kv-answer-key" }, h("label", {}, "Answer: ", box), note, back, use);

  store.watch(resultsAndInputs, () => {
    const [comparison, verdict] = [comparisonOnShow(store), onShow(store)?.run.verdict];
    const key = comparison && answerKeys.get(comparison); // a page with no server has none
    const suggested = key ? key.suggested : verdict?.basis === "suggested";
    const words = key ? (key.suggested ?? key.expected) : (verdict?.answers.join("\n") ?? "");
    const asksForNone = verdict?.caveat === "open-ended" || verdict?.caveat === "forced";
    const unneeded = !words && (!key || (asksForNone && !key.declined)) && document.activeElement !== box;
    element.hidden = unneeded || staleInputs(store).length > 0;
    element.dataset.source = suggested ? "suggested" : words ? "expected" : key?.searching ? "searching" : "none";
    box.readOnly = !key;
    if (!typing || document.activeElement !== box) setValue(box, words);
    setText(note, key ? noteOn(key) : suggested ? "suggested from the text." : "");
    back.hidden = !key?.found || Boolean(suggested);
    setText(back, key?.found ? `Use the suggestion “${key.found}”` : "");
  });
  return element;
}

/** @param {import("../runs/answer_key.js").AnswerKey} key */
function noteOn({ suggested, expected, searching, failure, declined }) {
  if (failure) return failure;
  if (suggested) return "suggested from the text. If it is wrong, type or select other words.";
  if (expected.trim() || declined) return "";
  return searching ? "looking for one in the text…" : "Type one, or select its words in the text.";
}
