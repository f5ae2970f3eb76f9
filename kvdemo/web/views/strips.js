// Under the slider, a strip for each strategy: where it holds, and where it breaks.

import { fill, h, hint } from "../lib/dom.js";
import { sizeShare, sliderWords } from "../lib/format.js";
import { toPercent } from "../lib/numbers.js";
import { OUTCOMES, marksOf, stripsOf } from "../runs/strips.js";
import { comparisonOnShow, questionOnShow, staleInputs } from "../state/derived.js";
import { followsSlider, shownPercent } from "../state/draft.js";
import { driftTint } from "./answer.js";

const TICKS = [0, 25, 50, 75, 95];

/** @param {Store} store @param {Comparing} comparing */
export function stripsView(store, comparing) {
  const element = h("div", { id: "strips", class: "kv-strips" });
  const { maxPercent } = store.settings;
  /** @param {number} percent */
  const across = (percent) => `${(100 * percent) / maxPercent}%`;

  /** @param {import("../runs/strips.js").Cell} cell @param {string} name @param {boolean} bySize */
  function cellView({ ratio, from, to, outcome, drift }, name, bySize) {
    const onclick = () => {
      comparing.slide(toPercent(ratio));
      comparing.release();
    };
    const words = outcome ? OUTCOMES[outcome].words : "not answered";
    const title = `${name} with ${sliderWords(ratio, bySize)}: ${words}${drift === null ? "" : `, drift ${drift.toFixed(2)}`}`;
    const tint = outcome === "unsure" && drift !== null ? `;background:${driftTint(drift)}` : "";
    const style = `left:${across(from)};width:${across(to - from)}${tint}`;
    return h(
      "i",
      { "data-outcome": outcome ?? "none", "data-percent": toPercent(ratio), style, title, onclick },
      outcome && OUTCOMES[outcome].mark,
    );
  }

  /** Pressing one gives the other lanes' contexts the same size. @param {ReturnType<typeof marksOf>[number]} mark */
  function markView({ name, size, percent, outcome }) {
    const onclick = () => {
      comparing.slide(Math.min(maxPercent, Math.ceil(percent)));
      comparing.release();
    };
    const words = `fixed at size ${sizeShare(size)}: ${OUTCOMES[outcome].words}`;
    const style = `left:${across(Math.min(maxPercent, percent))}`;
    const mark = h(
      "i",
      { "data-outcome": outcome, style, title: `${name}, ${words}`, onclick },
      OUTCOMES[outcome].mark,
    );
    const track = h("div", { class: "kv-track", "aria-hidden": "true" }, mark);
    return h("div", { class: "kv-strip kv-marks" }, h("b", {}, name), track, h("span", { class: "kv-hint" }, words));
  }

  /** @param {State} state */
  function draw({ receiving, draft }) {
    const comparison = comparisonOnShow(store);
    element.ariaBusy = `${receiving}`;
    const strips = comparison ? stripsOf(comparison, maxPercent) : [];
    const moves = draft.lanes.some((lane) => followsSlider(lane, store.settings));
    if (!comparison || !strips.length) return fill(element, !moves && hint("None of these lanes follows the slider."));
    const rows = strips.map(({ name, cells, summary }) => {
      const track = h(
        "div",
        { class: "kv-track", "aria-hidden": "true" },
        cells.map((cell) => cellView(cell, name, comparison.inputs.bySize)),
      );
      return h("div", { class: "kv-strip" }, h("b", {}, name), track, h("span", { class: "kv-hint" }, summary));
    });
    const ticks = TICKS.map((percent) =>
      h("span", { style: `left:${across(percent)}` }, `${shownPercent(percent, comparison.inputs.bySize)}%`),
    );
    const unsure = strips.some((strip) => strip.cells.some((cell) => cell.outcome === "unsure"));
    const key = `✓ keeps the answer, ✕ loses it${unsure ? ", ? unsure" : ""}`;
    const scale = h(
      "div",
      { class: "kv-strip kv-scale" },
      h("b"),
      h("div", { class: "kv-track" }, ticks),
      h("span", { class: "kv-hint" }, key),
    );
    const subject = draft.followUps.length > 0 && `These strips are of question ${questionOnShow(store) + 1} alone. `;
    const note = ladderNote(comparison, receiving, store.settings);
    fill(
      element,
      marksOf(comparison).map(markView),
      rows,
      scale,
      h("p", { class: "kv-hint", id: "ladder-note" }, subject, note),
    );
  }

  store.watch(({ comparison: first, receiving, draft }) => {
    const shown = comparisonOnShow(store);
    const answers = [shown, shown?.finishedRuns, shown?.current?.results, first?.finishedRuns, first?.ladder];
    return [draft.lanes, draft.followUps, receiving, ...answers];
  }, draw);
  store.watch(
    ({ draft }) => [draft.percent],
    ({ draft }) => element.style.setProperty("--slider", across(draft.percent)),
  );
  store.watch(
    () => [staleInputs(store).length > 0],
    () => element.classList.toggle("kv-stale", staleInputs(store).length > 0),
  );
  return element;
}

/** @param {Comparison} comparison @param {boolean} receiving @param {Settings} settings */
function ladderNote({ ladder: { ratios, note }, runs, current }, receiving, { metered }) {
  const done = ratios.filter((ratio) => runs.has(ratio)).length;
  const count = `${done} of ${ratios.length}`;
  if (done === ratios.length || current?.streaming) return note;
  if (receiving) return `Answering at other ratios too: ${count} so far. ${note}`;
  return `${metered ? `The GPU time covered ${count} ratios` : `${count} ratios were answered`}. Generate answers more. ${note}`;
}
