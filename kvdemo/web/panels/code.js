// The lines that do in the visitor's own code what a lane does here.

import { button, field, h, hint, row, setText } from "../lib/dom.js";
import { debounce } from "../lib/timers.js";
import { onShow, requestOnShow } from "../state/derived.js";
import { copy, copyBox } from "../views/copy_box.js";
import { laneChoice } from "../views/lane_choice.js";
import { menu } from "../views/menu.js";
import { statusLine } from "../views/status.js";

/** @param {Store} store @param {Api} api */
export function codeMenu(store, api) {
  const output = copyBox(store, "code", 20);
  const [lines, about] = [h("pre", { id: "commands", tabindex: 0, role: "group", "aria-label": "Commands" }), hint()];
  async function copyCommands() {
    const copied = await copy(lines.textContent ?? "");
    if (!copied) getSelection()?.selectAllChildren(lines);
    store.say("code", copied ? "The commands are on the clipboard." : "The commands are selected, for you to copy.");
  }
  const heading = row(about, button("Copy the commands", copyCommands, { id: "copy-commands" }));
  const serving = h("div", { hidden: true }, heading, lines);
  /** What the code on its way was asked for. */
  let wanted = "";
  const show = store.guard("code", async (/** @type {boolean} */ copies) => {
    showSoon.cancel();
    const [{ request, timing, what }, { lane }] = [requestOnShow(store), choice];
    const asked = (wanted = JSON.stringify([request, lane]));
    const { code, commands, differences } = await api.call("code", { request, lane, timing });
    if (asked !== wanted) return;
    const text = request.context.trim() && "your text as document.txt";
    const files = [text, request.image && "your picture as picture.png"].filter(Boolean).join(" and ");
    setText(about, `Or save ${files || "a text as document.txt"}, and serve it to any OpenAI client:`);
    serving.hidden = !commands;
    lines.textContent = commands ?? "";
    const subject = lane === null ? what : `lane ${lane + 1} of ${what}`;
    const message = differences.length
      ? `This follows ${subject}. ${differences.join(" ")}`
      : `This reproduces ${subject}.`;
    await output.offer(code, message, copies);
    output.element.scrollTop = output.element.scrollHeight; // the lines that compress come after the whole text
  });
  const choice = laneChoice(store, () => show(false));
  const showSoon = debounce(() => element.open && show(false), 150);
  const element = menu(
    "code",
    "Use this in code",
    row(
      field("For", choice.element),
      button("Copy the code", () => show(true), { id: "make-code" }),
    ),
    statusLine(store, "code"),
    output.element,
    serving,
  );
  element.addEventListener("toggle", () => element.open && show(false));
  store.watch(
    ({ draft, shownFollowUp }) => [draft, shownFollowUp, choice.lane],
    () => {
      wanted = "";
      serving.hidden = output.element.hidden = true;
      showSoon();
    },
  );
  // A run that ends only adds to the code, so the code stays in place, and keeps the focus, until the new one is there.
  store.watch(() => [onShow(store)?.run.finished], showSoon);
  return element;
}
