// Under the slider, a strip for each strategy: where it holds, and where it breaks.

import { fill, h, hint } from "../lib/dom.js";
import { sizeShare, sliderWords } from "../lib/format.js";
import { toPercent } from "../lib/numbers.js";
import { marksOf, stripsOf, wordsFor } from "../runs/strip_cells.js";
import { comparisonOnShow, staleInputs } from "../state/derived.js";
import { followsSlider } from "../state/draft.js";

/** @param {Store} store @param {Comparing} comparing */
export function stripsView(store, comparing) {
  const element = h("div", { id: "strips", class: "kv-strips" });
  const { maxPercent } = store.settings;
  /** @param {number} percent */
  const across = (percent) => `${(100 * percent) / maxPercent}%`;

  /** @param {import("../runs/strip_cells.js").Cell} cell @param {string} name @param {boolean} bySize */
  function cellView({ ratio, from, to, outcome, verdict, drift }, name, bySize) {
    const onclick = () => {
      comparing.slide(toPercent(ratio));
      comparing.release();
    };
    const words = outcome ? wordsFor(outcome, verdict).words : "not answered";
    const title = `${name} with ${sliderWords(ratio, bySize)}: ${words}${drift === null ? "" : `, drift ${drift.toFixed(2)}`}`;
    const style = `left:${across(from)};width:${across(to - from)}`;
    return h("i", { "data-outcome": outcome ?? "none", "data-percent": toPercent(ratio), style, title, onclick });
  }

  /** Pressing one gives the other lanes' contexts the same size. @param {ReturnType<typeof marksOf>[number]} mark */
  function markView({ name, size, percent, outcome, verdict }) {
    const onclick = () => {
      comparing.slide(Math.min(maxPercent, Math.ceil(percent)));
      comparing.release();
    };
    const words = `${wordsFor(outcome, verdict).brief} at its size, ${sizeShare(size)}`;
    const style = `left:${across(Math.min(maxPercent, percent))}`;
    const mark = h("i", { "data-outcome": outcome, style, title: `${name}, ${words}`, onclick });
    const track = h("div", { class: "kv-track", "aria-hidden": "true" }, mark);
    return h("div", { class: "kv-strip kv-fixed" }, h("b", {}, name), track, h("span", { class: "kv-hint" }, words));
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
    const note = h("p", { class: "kv-hint", id: "slider-note" }, shortfall(comparison, receiving, store.settings));
    fill(element, marksOf(comparison).map(markView), rows, note);
  }

  store.watch(({ comparison: first, receiving, draft }) => {
    const shown = comparisonOnShow(store);
    const answers = [shown, shown?.finishedRuns, shown?.current?.finished, first?.finishedRuns, first?.planned];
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

/** Why some ratios have no answers, once no more are coming. @param {Comparison} comparison @param {boolean} receiving @param {Settings} settings */
function shortfall({ planned: { ratios, note }, runs }, receiving, { metered, models }) {
  const done = ratios.filter((ratio) => runs.has(ratio)).length;
  if (receiving || done === ratios.length) return note;
  const count = `${done} of ${ratios.length} ratios`;
  const more = models.length ? " Generate answers more." : ""; // an export has no model
  return `${metered ? `The GPU time covered ${count}` : `${count} were answered`}.${more} ${note}`;
}
