// A button in the header with a panel under it. A click elsewhere or Escape closes it.

import { fold, h } from "../lib/dom.js";

/** @param {string} id @param {string} title @param {import("../lib/dom.js").Child[]} children */
export function menu(id, title, ...children) {
  const element = fold(id, title, h("div", {}, ...children));
  element.className = "kv-menu";
  addEventListener(
    "pointerdown",
    ({ target }) => element.contains(/** @type {Node} */ (target)) || (element.open = false),
  );
  element.addEventListener("keydown", ({ key }) => {
    if (key !== "Escape") return;
    element.open = false;
    element.querySelector("summary")?.focus();
  });
  return element;
}
