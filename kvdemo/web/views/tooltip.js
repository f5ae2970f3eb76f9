// The maps' tooltip. Plotly's own would read a token such as <b> as markup.

import { fill, h } from "../lib/dom.js";

/** Adds a tooltip to the page. The function returned shows `lines` above a pointer, or hides them. */
export function tooltip() {
  const element = h("div", { class: "kv kv-tip", hidden: true });
  document.body.append(element);
  addEventListener("scroll", () => (element.hidden = true), { passive: true, capture: true });
  /** @param {string[] | null} lines @param {MouseEvent} [pointer] */
  return (lines, pointer) => {
    element.hidden = !lines;
    if (!lines || !pointer) return;
    (document.querySelector(".kv dialog[open]") ?? document.body).append(element); // which covers all else
    fill(
      element,
      lines.map((line) => h("div", {}, line)),
    );
    element.style.left = `${Math.max(4, Math.min(pointer.clientX + 12, innerWidth - element.offsetWidth - 20))}px`;
    element.style.top = `${pointer.clientY - element.offsetHeight - 10}px`;
  };
}
