// The lines that do in the visitor's own code what a lane does here.

import { button, field, row } from "../lib/dom.js";
import { requestOnShow } from "../state/derived.js";
import { copyBox } from "../views/copy_box.js";
import { laneChoice } from "../views/lane_choice.js";
import { menu } from "../views/menu.js";
import { statusLine } from "../views/status.js";

/** @param {Store} store @param {Api} api */
export function codeMenu(store, api) {
  const output = copyBox(store, "code", 20);
  const show = store.guard("code", async (/** @type {boolean} */ copies) => {
    const [{ request, timing, what }, { lane }] = [requestOnShow(store), choice];
    const { code, differences } = await api.call("code", { request, lane, timing });
    if (lane !== choice.lane) return;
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
    "Use this cache",
    row(field("For", choice.element), copy),
    statusLine(store, "code"),
    output.element,
  );
  element.addEventListener("toggle", () => element.open && show(false));
  return element;
}
