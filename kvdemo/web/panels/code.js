// The lines that do in the visitor's own code what a lane does here.

import { button, field, h, row } from "../lib/dom.js";
import { requestOnShow } from "../state/derived.js";
import { copyBox } from "../views/copy_box.js";
import { laneChoice } from "../views/lane_choice.js";
import { menu } from "../views/menu.js";
import { statusLine } from "../views/status.js";

/** @param {Store} store @param {Api} api */
export function codeMenu(store, api) {
  const output = copyBox(store, "code", 20);
  const lines = h("pre", { id: "commands" });
  const about = "Or save your text as document.txt, and serve it to any OpenAI client:";
  const serving = h("div", { hidden: true }, h("p", { class: "kv-hint" }, about), lines);
  const show = store.guard("code", async (/** @type {boolean} */ copies) => {
    const [{ request, timing, what }, { lane }] = [requestOnShow(store), choice];
    const { code, commands, differences } = await api.call("code", { request, lane, timing });
    if (lane !== choice.lane) return;
    serving.hidden = !commands;
    lines.textContent = commands ?? "";
    const subject = lane === null ? what : `lane ${lane + 1} of ${what}`;
    const message = differences.length
      ? `This follows ${subject}. ${differences.join(" ")}`
      : `This reproduces ${subject}.`;
    await output.offer(code, message, copies);
  });
  const choice = laneChoice(store, () => show(false));
  const copy = button("Copy the code", () => show(true), { id: "make-code" });
  const element = menu(
    "code",
    "Use this in code",
    row(field("For", choice.element), copy),
    statusLine(store, "code"),
    output.element,
    serving,
  );
  element.addEventListener("toggle", () => element.open && show(false));
  return element;
}
