// How long the run on show took.

import { h, setText } from "../lib/dom.js";
import { onShow, resultsAndInputs } from "../state/derived.js";

/** @param {Store} store */
export function costNote(store) {
  const element = h("p", { class: "kv-hint", id: "cost" });
  store.watch(resultsAndInputs, () => {
    const timing = onShow(store)?.run.finished?.results.timing ?? {};
    const parts = [
      `Time to first token: ${timing.first_token_s?.toFixed?.(2)} s${timing.prefill_reused ? ", with no new prefill" : ""}`,
      Number.isFinite(timing.step_ms) && `, then ${timing.step_ms.toFixed(0)} ms a step for all lanes together`,
      timing.shared_with && `, shared with up to ${timing.shared_with} other runs`,
      ` (${timing.device}, ${timing.dtype}, ${timing.mode}).`,
    ];
    setText(element, Number.isFinite(timing.first_token_s) ? parts.filter(Boolean).join("") : "");
  });
  return element;
}
