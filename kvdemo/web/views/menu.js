// A button in the header with a panel under it. Escape closes it, and so does a click or the focus going elsewhere.

import { fold, h } from "../lib/dom.js";

/** @param {string} id @param {string} title @param {import("../lib/dom.js").Child[]} children */
export function menu(id, title, ...children) {
  const element = fold(id, title, h("div", {}, ...children));
  element.className = "kv-menu";
  element.name = "kv-menu"; // the browser keeps only one of a name open
  for (const name of ["pointerdown", "focusin"]) {
    addEventListener(name, ({ target }) => {
      if (target instanceof Node && !element.contains(target)) element.open = false;
    });
  }
  addEventListener("keydown", ({ key }) => {
    if (key !== "Escape" || !element.open) return;
    element.open = false;
    element.querySelector("summary")?.focus();
  });
  return element;
}
