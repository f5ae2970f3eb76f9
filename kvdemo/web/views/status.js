// A line for progress and errors, which screen readers announce.

import { h, setText } from "../lib/dom.js";

/** An error is scrolled into sight, unless the line is `passive`: no button press is waiting for it.
 * @param {Store} store @param {StatusName} name @param {string} id */
export function statusLine(store, name, id = `${name}-status`, passive = false) {
  const element = h("p", { class: "kv-status", role: "status", id });
  store.watch(
    (state) => [state.status[name]],
    ({ status }) => {
      const { text, state } = status[name] ?? { text: "", state: "idle" };
      setText(element, text);
      element.dataset.state = state;
      if (state === "error" && !passive) element.scrollIntoView({ block: "nearest" });
    },
  );
  return element;
}
