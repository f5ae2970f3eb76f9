// Going from another tab to the board.

import { narrow } from "../lib/dom.js";

/** Open the Compare tab with a strategy's card in sight, and the focus on what comes next.
 * @param {Store} store @param {string} strategy */
export function showBoard(store, strategy) {
  store.update({ tab: "compare" });
  const lane = store.state.draft.lanes.findIndex((one) => one.strategy === strategy);
  // The page is still scrolled as far down as it was on the other tab.
  document.querySelector(".kv-header")?.scrollIntoView();
  if (narrow.matches) document.getElementById(`lane-${lane}`)?.scrollIntoView();
  const next = store.settings.metered && !narrow.matches ? "generate" : `strategy-${lane}`;
  document.getElementById(next)?.focus({ preventScroll: true });
}
