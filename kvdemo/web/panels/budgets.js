// PrefixKV's search: each layer's cumulative importance, the common threshold, and the budgets that result.

import { Plot, SERIES, axis, chart, theme } from "../charts/plot.js";
import { fill, h, hint, setText } from "../lib/dom.js";
import { outOfDate } from "../lib/format.js";
import { range, toPercent, total } from "../lib/numbers.js";
import { reachOf } from "../runs/windows.js";
import { amountOf } from "../runs/wording.js";
import { onShow, resultsAndInputs, staleInputs } from "../state/derived.js";

const ABOUT =
  "PrefixKV gives each layer of the model a budget of its own. Each line is a layer, stronger for later ones. A layer keeps the " +
  "tokens that it needs to reach the common threshold, so one that spreads its attention gets a larger budget.";
const NONE_YET = "Generate with a PrefixKV lane on the Compare tab, and its search for budgets appears here.";
const UNEQUAL_REACH =
  "There is no common threshold to plot: this model's sliding-window layers see less of the context than its others, " +
  "so PrefixKV searches among each kind on its own.";

/** @param {Run} run */
const reachesDiffer = ({ prompt, context }) => new Set(reachOf(prompt, context)).size > 1;

/** The PrefixKV lanes on show that have something to plot. @param {Store} store */
export function budgetColumns(store) {
  const searches = store.state.comparison?.searches ?? [];
  return (onShow(store)?.columns ?? []).filter(
    ({ lane, index }) => lane.start.spec.strategy === "prefixkv" && (searches[index] || reachesDiffer(lane.run)),
  );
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
      setText(shown[at].heading, `${column.name}, ${amountOf(column, store.settings)}`);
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
      const [column, search] = [onShow(store)?.columns[index], store.state.comparison?.searches[index]];
      return column ? figure(column, search) : null;
    };
    return new Plot(draw, { name: `${name}: ${title}`, attributes: { id: `${id}-${index}` } });
  };
  const search = reachesDiffer(lane.run) ? [] : [plot(importance, "cumulative importance", "importance")];
  return { heading: h("h3"), plots: [...search, plot(budgets, "budgets", "layer-budgets")] };
}

/** @param {Column} column @param {BudgetSearch | null} [search] @returns {Figure | null} */
function importance({ lane, previewed }, search) {
  if (!search) return null;
  const { tokens, cumulative, thresholds } = search;
  const { ratio, budget } = lane.start.spec;
  const threshold = budget || ratio === null ? undefined : thresholds?.[previewed ?? toPercent(ratio)];
  const data = cumulative.map((y, layer) => {
    const color = `rgba(30,136,200,${0.25 + (0.75 * layer) / cumulative.length})`;
    return { x: tokens, y, mode: "lines", name: `layer ${layer}`, line: { width: 1, color } };
  });
  if (threshold !== undefined) {
    data.push({
      x: [0, reachOf(lane.run.prompt, lane.run.context)[0]],
      y: [threshold, threshold],
      mode: "lines",
      name: "threshold",
      line: { color: SERIES[1], width: 2 },
    });
  }
  const title =
    threshold === undefined
      ? "Cumulative importance"
      : `Cumulative importance; threshold ${threshold.toFixed(3)} in orange`;
  return {
    data,
    layout: chart(title, axis("a layer's best tokens"), axis("share of its importance", { range: [0, 1.02] }), {
      showlegend: false,
    }),
  };
}

/** @param {Column} column @returns {Figure} */
function budgets({ lane, mask: { kept, context } }) {
  const { layers, heads } = lane.run.prompt;
  const y = range(layers).map((layer) => total(kept.subarray(layer * heads * context, (layer * heads + 1) * context)));
  const reach = reachOf(lane.run.prompt, context);
  /** @type {object[]} */
  const data = [{ type: "bar", y, name: "kept", marker: { color: theme().kept } }];
  const sliding = reach.some((entries) => entries < context);
  if (sliding) {
    const removed = reach.map((entries, layer) => entries - y[layer]);
    data.push({ type: "bar", y: removed, name: "removed", marker: { color: theme().pruned } });
  }
  const yaxis = axis(sliding ? "tokens" : "tokens kept", { range: [0, Math.max(...reach)] });
  const xaxis = axis("layer", layers < 8 ? { dtick: 1 } : {});
  return { data, layout: chart("Budgets for the context", xaxis, yaxis, { barmode: "stack" }) };
}
