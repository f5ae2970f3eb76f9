// What each lane takes in time when it runs alone.

import { fill, fold, h, hint, table } from "../lib/dom.js";
import { differences, followsSlider, toRequest } from "../state/draft.js";
import { studyControls } from "./study_controls.js";

/** @param {Store} store @param {Studying} studying */
export function timingPanel(store, studying) {
  const { settings } = store;
  const results = h("div", { id: "alone-results" });
  store.watch(
    ({ alone }) => [alone],
    ({ alone }) => {
      /** @param {AloneMessage} lane */
      const cells = (lane) => [
        lane.name,
        `${lane.first_token_s.toFixed(2)} s`,
        lane.step_ms ? `${lane.step_ms.toFixed(1)} ms` : "–",
      ];
      fill(results, alone && table(["Lane", "First token", "Median step"], alone.messages.map(cells)));
    },
  );
  const controls = studyControls(store, studying, "alone", {
    label: "Time each lane",
    order: () => ({ request: toRequest(store.state.draft, settings) }),
    changes: ({ draft }) => {
      const moved =
        draft.percent !== store.state.draft.percent && draft.lanes.some((lane) => followsSlider(lane, settings));
      return [...differences(draft, store.state.draft, settings), ...(moved ? ["the share removed"] : [])];
    },
    results,
  });
  const about =
    "In the comparison all lanes share every step, so none has a time of its own. This runs each by itself, without measuring drift.";
  return fold("alone", "Time each lane alone", hint(about), ...controls);
}
