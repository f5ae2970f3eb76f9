// PrefixKV's search: each layer's cumulative importance, the common threshold, and the budgets that result.

import { Plot, axis, chart, theme } from "../charts/plot.js";
import { button, fill, h, hint, row, setText } from "../lib/dom.js";
import { outOfDate, percent } from "../lib/format.js";
import { range, total } from "../lib/numbers.js";
import { tally } from "../runs/masks.js";
import { reachOf } from "../runs/windows.js";
import { comparisonOnShow, onShow, resultsAndInputs, staleInputs } from "../state/derived.js";
import { sliderView } from "../views/slider.js";
import { statusLine } from "../views/status.js";

const ABOUT =
  "PrefixKV gives each layer of the model a budget of its own. Each line is a layer, stronger for later ones. A layer keeps the " +
  "tokens that it needs to reach the common threshold, so one that spreads its attention gets a larger budget.";
const NONE_YET = "Run PrefixKV on the Compare tab's text, and its search for budgets appears here.";
const UNEQUAL_REACH =
  "There is no common threshold to plot: this model's layers differ in their sliding windows or in their heads, " +
  "so PrefixKV searches among each kind on its own.";

/** @param {Run} run */
function reachesDiffer({ prompt, context }) {
  const reach = reachOf(prompt, context);
  return new Set(prompt.layers.attending.map((layer) => `${reach[layer]} ${prompt.layer_heads[layer]}`)).size > 1;
}

/** The PrefixKV lanes on show that have something to plot. @param {Store} store */
export function budgetColumns(store) {
  const searches = comparisonOnShow(store)?.searches ?? [];
  return (onShow(store)?.columns ?? []).filter(
    ({ lane, index }) => lane.start.spec.strategy === "prefixkv" && (searches[index] || reachesDiffer(lane.run)),
  );
}

/** The slider, and a way to run PrefixKV without leaving its plots.
 * @param {Store} store @param {Editing} editing @param {Comparing} comparing */
export function budgetControls(store, editing, comparing) {
  function generate() {
    editing.addLane("prefixkv");
    comparing.generate();
  }
  const slider = sliderView(store, comparing, "budgets-ratio");
  // The other measure outdates the plots, as it does the cards.
  slider.querySelector("select")?.addEventListener("change", () => {
    if (budgetColumns(store).length && !store.settings.metered) generate();
  });
  const run = button("Run PrefixKV", generate, { id: "run-budgets", class: "kv-primary" });
  const controls = row(run, statusLine(store, "run", "budgets-status", true));
  store.watch(resultsAndInputs, () => {
    const [first] = budgetColumns(store);
    controls.hidden = Boolean(first && (first.exact || first.previewed !== null)) && !staleInputs(store).length;
  });
  return [slider, controls];
}

/** A pair of plots for each PrefixKV lane of the comparison. @param {Store} store */
export function budgetsPanel(store) {
  const [note, mark, lanes] = [hint(), h("p", { class: "kv-stale-mark" }), h("div", { class: "kv-results" })];
  /** @type {ReturnType<typeof lanePlots>[]} */
  let shown = [];
  const columns = () => budgetColumns(store);

  store.watch(
    () => [
      columns()
        .map((column) => `${column.index} ${column.name} ${reachesDiffer(column.lane.run)}`)
        .join(),
    ],
    () => {
      shown.forEach(({ plots }) => plots.forEach((plot) => plot.dispose()));
      shown = columns().map((column) => lanePlots(store, column));
      fill(
        lanes,
        shown.map(({ heading, plots }) => [
          heading,
          h(
            "div",
            { class: "kv-charts" },
            plots.map((plot) => plot.element),
          ),
        ]),
      );
      const [first] = columns();
      setText(note, !first ? NONE_YET : reachesDiffer(first.lane.run) ? UNEQUAL_REACH : ABOUT);
    },
  );
  store.watch(resultsAndInputs, () => {
    setText(mark, shown.length ? outOfDate(staleInputs(store)) : "");
    lanes.classList.toggle("kv-stale", Boolean(mark.textContent));
    columns().forEach((column, at) => {
      const amount = `${percent(column.mask.removed)} removed`;
      setText(shown[at].heading, column.name.endsWith(amount) ? column.name : `${column.name}, ${amount}`);
      shown[at].plots.forEach((plot) => plot.draw());
    });
  });
  return [note, mark, lanes];
}

/** @param {Store} store @param {Column} column */
function lanePlots(store, { index, name, lane }) {
  /** @param {(column: Column, search?: BudgetSearch | null) => Figure | null} figure @param {string} title @param {string} id */
  const plot = (figure, title, id) => {
    const draw = () => {
      const [column, search] = [onShow(store)?.columns[index], comparisonOnShow(store)?.searches[index]];
      return column ? figure(column, search) : null;
    };
    return new Plot(draw, { name: `${name}: ${title}`, attributes: { id: `${id}-${index}` } });
  };
  const search = reachesDiffer(lane.run) ? [] : [plot(importance, "cumulative importance", "importance")];
  return { heading: h("h3"), plots: [...search, plot(budgets, "budgets", "layer-budgets")] };
}

/** @param {Column} column @param {BudgetSearch | null} [search] @returns {Figure | null} */
function importance({ lane, mask }, search) {
  if (!search) return null;
  const { tokens, cumulative, thresholds } = search;
  // The server has searched at each whole percent.
  const at = Math.min(99, 100 * mask.removed);
  const threshold = thresholds
    ? thresholds[Math.floor(at)] * (1 - (at % 1)) + thresholds[Math.ceil(at)] * (at % 1)
    : undefined;
  const data = cumulative.map((y, layer) => {
    const color = `rgba(232,116,30,${0.25 + (0.75 * layer) / cumulative.length})`;
    return {
      x: tokens,
      y,
      mode: "lines",
      name: `layer ${lane.run.prompt.layers.attending[layer]}`,
      line: { width: 1, color },
    };
  });
  if (threshold !== undefined) {
    data.push({
      x: [0, Math.max(...reachOf(lane.run.prompt, lane.run.context))],
      y: [threshold, threshold],
      mode: "lines",
      name: "threshold",
      line: { color: theme().ink, width: 2 },
    });
  }
  const title =
    threshold === undefined
      ? "Cumulative importance"
      : `Cumulative importance; the line is the threshold, about ${threshold.toFixed(2)}`;
  return {
    data,
    layout: chart(title, axis("a layer's best tokens"), axis("share of its importance", { range: [0, 1.02] }), {
      showlegend: false,
    }),
  };
}

/** @param {Column} column @returns {Figure} */
function budgets({ lane, mask }) {
  const { kept, context } = mask;
  const { layers } = lane.run.prompt;
  const y = range(layers.count).map((layer) => {
    const [row] = layers.rowsOf(layer, 0);
    return row === undefined ? 0 : total(kept.subarray(row * context, (row + 1) * context));
  });
  const reach = reachOf(lane.run.prompt, context);
  /** @type {object[]} */
  const data = [{ type: "bar", y, name: "kept when the text was compressed", marker: { color: theme().kept } }];
  const sliding = layers.attending.some((layer) => reach[layer] < context);
  if (sliding) {
    const removed = reach.map((entries, layer) => entries - y[layer]);
    data.push({ type: "bar", y: removed, name: "removed", marker: { color: theme().pruned } });
  }
  const now = range(layers.count).map((layer) => tally(mask, layers.rowsOf(layer, 0), 0, context).now);
  if (`${now}` !== `${y}`) {
    const marker = { symbol: "line-ew-open", size: 9, color: theme().ink, line: { width: 2 } };
    data.push({ y: now, name: "left after the answer, as on its card", mode: "markers", marker });
  }
  const yaxis = axis(sliding ? "tokens" : "tokens kept", { range: [0, Math.max(...reach)] });
  const xaxis = axis("layer", layers.count < 8 ? { dtick: 1 } : {});
  return { data, layout: chart("Budgets for the context", xaxis, yaxis, { barmode: "stack", showlegend: true }) };
}
