// The numbers on a card: the memory that the lane holds, and how far it strayed from the full cache.

import { h } from "../lib/dom.js";
import { bytes, percent, sizeShare, sliderWords } from "../lib/format.js";
import { mean, onSlider } from "../lib/numbers.js";
import { outgrowsWindow } from "../runs/windows.js";
import { sliderOf } from "../state/draft.js";

/** @param {Column} column */
export function laneFigures(column) {
  const { lane, size, previewed } = column;
  const moved = previewed === null && lane.ratio !== null && lane.ratio !== onSlider(sliderOf(lane.start.spec) ?? 0);
  const held = previewed === null && lane.result?.held_bytes;
  const share = previewed === null ? (lane.run.verdict?.lanes[lane.index].held_share ?? null) : null;
  const counted = outgrowsWindow(lane.run) ? " within their layer's window" : "";
  const removed = `${percent(column.mask.removed, 1)} of the context's entries${counted} were removed`;
  return [
    h(
      "div",
      {},
      held &&
        h(
          "span",
          { title: "At 16 bits, with the question and the answer" },
          share !== null && [h("b", { class: "kv-held" }, sizeShare(share)), " of the memory, "],
          h("span", { class: "kv-bytes" }, bytes(held)),
        ),
      h(
        "span",
        { title: removed },
        moved ? "context at first " : "context ",
        h("span", { class: "kv-size" }, size === null ? "?" : sizeShare(size)),
      ),
    ),
    h("div", { class: "kv-bar" }, h("i", { style: `width:${Math.min(100, 100 * (share ?? size ?? 0))}%` })),
    h(
      "div",
      { class: "kv-quality" },
      column.exact ? quality(lane) : `The answer is from ${sliderWords(lane.ratio ?? 0, lane.run.bySize)}.`,
    ),
  ];
}

/** What the lane chose, and how to serve it. @param {Column} column */
export function laneNotes({ lane, exact }) {
  const [choice, serving] = [lane.result?.details?.choice, lane.run.verdict?.lanes[lane.index].serving];
  const warning = lane.result?.details?.warning;
  const [before, after] = serving?.flags ? serving.text.split(serving.flags) : [serving?.text];
  return [
    exact && typeof choice === "string" && h("p", { class: "kv-hint kv-chosen" }, choice),
    typeof warning === "string" && h("p", { class: "kv-hint kv-warning" }, warning),
    serving && h("p", { class: "kv-hint kv-serving" }, before, serving.flags && h("code", {}, serving.flags), after),
  ];
}

/** @param {Lane} lane */
function quality({ tokens, run, start }) {
  if (!tokens.length || start.spec.strategy === "full") return [];
  const measured = tokens[0].kl !== null;
  // Without drift, only a full lane that writes freely shows what the full cache would have chosen.
  const compared = measured || (!run.request.forced_ids && run.request.lanes.some((lane) => lane.strategy === "full"));
  const departure = tokens.findIndex((token) => token.departs);
  const lost = measured && percent(mean(tokens.map((token) => token.lost ?? 0)));
  const explanation = `KL from the full cache, in nats per token. ${lost} of the full cache's attention falls on what this lane removed.`;
  return [
    measured && h("span", { title: explanation }, `drift ${mean(tokens.map((token) => token.kl ?? 0)).toFixed(3)}`),
    compared && h("span", {}, departure >= 0 ? `▸ departs at token ${departure + 1}` : "same words as full"),
  ];
}
