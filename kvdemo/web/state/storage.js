// Keeps what was typed through a reload. It lies in the tab's own storage, and goes when the tab is closed.

import { debounce } from "../lib/timers.js";

const KEY = "kvdemo-draft-2";

/** @returns {Partial<State>} */
export function restore() {
  try {
    return JSON.parse(sessionStorage.getItem(KEY) ?? "{}");
  } catch {
    return {}; // the browser forbids storage
  }
}

/** @param {Store} store */
export function persist(store) {
  /** Whether it could be stored. If the browser has no room for all, the oldest replaced drafts go first. */
  function save() {
    const { draft, typedFollowUp, study, scale, link, tab } = store.state;
    const replaced = store.state.replaced.map((entry) => ({ draft: entry.draft }));
    for (let dropped = 0; dropped <= replaced.length; dropped++) {
      try {
        sessionStorage.setItem(
          KEY,
          JSON.stringify({ draft, typedFollowUp, study, scale, link, tab, replaced: replaced.slice(dropped) }),
        );
        return true;
      } catch {
        continue;
      }
    }
    return false;
  }

  const first = store.state.draft;
  store.watch(
    ({ draft, typedFollowUp, study, scale, link, tab }) => [draft, typedFollowUp, study, scale, link, tab],
    debounce(save, 400),
  );
  addEventListener("pagehide", save);
  // Where nothing can be stored, the browser asks before it leaves.
  const untouched = () => store.state.draft === first && !store.state.typedFollowUp.question;
  addEventListener("beforeunload", (event) => save() || untouched() || event.preventDefault());
}
