// Text for the visitor to take away. It goes when the inputs that it was made for change.

import { h } from "../lib/dom.js";

/** @param {Store} store @param {"share" | "code"} name of its status line @param {number} rows */
export function copyBox(store, name, rows) {
  const element = h("textarea", {
    id: `${name}-text`,
    class: "kv-code",
    rows,
    readonly: true,
    hidden: true,
    "aria-label": "Text to copy",
    spellcheck: "false",
  });
  store.watch(
    ({ draft, shownFollowUp }) => [draft, shownFollowUp],
    () => {
      if (store.state.status[name]?.text) store.say(name);
      element.hidden = true;
    },
  );
  /** @param {string} text @param {string} message */
  async function offer(text, message, copies = true) {
    Object.assign(element, { value: text, hidden: false });
    const copied = copies && (await copy(text));
    store.say(name, `${message}${copied ? " It is on the clipboard." : ""}`);
  }
  return { element, offer };
}

/** Whether the browser let the text onto the clipboard. @param {string} text */
export async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    return false;
  }
}
