// Words that are selected in the text become the answer that the lanes are judged by.

import { correctAnswer } from "../actions/judging.js";
import { debounce } from "../lib/timers.js";
import { onShow, staleInputs } from "../state/derived.js";

const LONGEST = 120; // characters; whoever selects more means to copy it
const SETTLED = 400; // milliseconds, as a phone's handles send no pointer events
const LETTER = String.raw`[\p{sc=Latin}\p{sc=Cyrillic}\p{sc=Greek}\p{N}]`; // of scripts that put spaces between words

/** @param {Store} store @param {HTMLElement} text holds a span for each token, with its position in `data-at` */
export function correctBySelecting(store, text) {
  let pressed = false;
  let taken = "";
  const take = debounce(() => {
    const run = onShow(store)?.run;
    if (pressed || !run || staleInputs(store).length) return;
    const words = selectedWords(text, run.context);
    if (words && words !== taken && words.length <= LONGEST) correctAnswer(store, words);
    taken = words;
  }, SETTLED);
  document.addEventListener("selectionchange", take);
  text.addEventListener("pointerdown", () => (pressed = true));
  for (const name of ["pointerup", "pointercancel"])
    addEventListener(name, () => pressed && ((pressed = false), take()));
}

/** Whole words, and only the context's. @param {HTMLElement} text @param {number} context its tokens */
function selectedWords(text, context) {
  const selection = getSelection();
  const range = selection?.rangeCount && !selection.isCollapsed && selection.getRangeAt(0);
  if (!range || !text.contains(range.commonAncestorContainer)) return "";
  const [before, after] = [new Range(), new Range()];
  before.selectNodeContents(text);
  before.setEnd(range.startContainer, range.startOffset);
  after.selectNodeContents(text);
  after.setStart(range.endContainer, range.endOffset);
  const question = text.querySelector(`[data-at="${context}"]`);
  if (question && !after.intersectsNode(question)) return "";
  const inside = `${range}`;
  /** The rest of a word that an end of the selection cuts. @param {string} outside @param {string} rest @param {string} edge */
  const cut = (outside, rest, edge) => (RegExp(edge, "u").test(inside) ? outside.match(RegExp(rest, "u"))?.[0] : "");
  const whole = [
    cut(`${before}`.slice(-LONGEST), `${LETTER}*$`, `^${LETTER}`),
    inside,
    cut(`${after}`, `^${LETTER}*`, `${LETTER}$`),
  ];
  return trimmed(whole.join("").replaceAll("↵\u200b", " "));
}

/** Words that are selected in the form's box are more often about to be edited, so they are only offered.
 * @param {(words: string) => void} offer hears of each selection there, with no words if it is no answer */
export function onSelectingInForm(offer) {
  document.addEventListener("selectionchange", () => {
    const box = document.activeElement;
    if (!(box instanceof HTMLTextAreaElement && box.closest("#context"))) return;
    const length = box.selectionEnd - box.selectionStart;
    offer(length > LONGEST ? "" : trimmed(box.value.slice(box.selectionStart, box.selectionEnd)));
  });
}

/** On one line, with no mark at either end. @param {string} words */
const trimmed = (words) => words.replace(/\s+/g, " ").replace(/^[ .,;:]+|[ .,;:]+$/g, "");
