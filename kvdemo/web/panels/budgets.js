// PrefixKV's search: each layer's cumulative importance, the common threshold, and the budgets that result.

import { Plot, SERIES, axis, chart, theme } from "../charts/plot.js";
import { fill, h, hint, setText } from "../lib/dom.js";
import { outOfDate } from "../lib/format.js";
import { range, toPercent, total } from "../lib/numbers.js";
import { amountOf } from "../runs/wording.js";
import { onShow, resultsAndInputs, staleInputs } from "../state/derived.js";

const ABOUT =
  "PrefixKV gives each layer of the model a budget of its own. Each line is a layer, stronger for later ones. A layer keeps the " +
  "tokens that it needs to reach the common threshold, so one that spreads its attention gets a larger budget.";

/** A pair of plots for each PrefixKV lane of the comparison. @param {Store} store */
export function budgetsPanel(store) {
  const [note, mark, lanes] = [hint(), h("p", { class: "kv-stale-mark" }), h("div", { class: "kv-results" })];
  /** @type {ReturnType<typeof lanePlots>[]} */
  let shown = [];
  const columns = () =>
    onShow(store)?.columns.filter(
      ({ lane, index }) => lane.start.spec.strategy === "prefixkv" && store.state.comparison?.searches[index],
    ) ?? [];

  store.watch(
    () => [
      columns()
        .map((column) => `${column.index} ${column.name}`)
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
      setText(
        note,
        shown.length
          ? ABOUT
          : "Generate with a PrefixKV lane on the Compare tab, and its search for budgets appears here.",
      );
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
function lanePlots(store, { index, name }) {
  /** @param {(column: Column, search: BudgetSearch) => Figure} figure @param {string} title @param {string} id */
  const plot = (figure, title, id) => {
    const draw = () => {
      const [column, search] = [onShow(store)?.columns[index], store.state.comparison?.searches[index]];
      return column && search ? figure(column, search) : null;
    };
    return new Plot(draw, { name: `${name}: ${title}`, attributes: { id: `${id}-${index}` } });
  };
  return {
    heading: h("h3"),
    plots: [plot(importance, "cumulative importance", "importance"), plot(budgets, "budgets", "layer-budgets")],
  };
}

/** @param {Column} column @param {BudgetSearch} search @returns {Figure} */
function importance({ lane, previewed }, { tokens, cumulative, thresholds }) {
  const { ratio, budget } = lane.start.spec;
  const threshold = budget || ratio === null ? undefined : thresholds?.[previewed ?? toPercent(ratio)];
  const data = cumulative.map((y, layer) => {
    const color = `rgba(30,136,200,${0.25 + (0.75 * layer) / cumulative.length})`;
    return { x: tokens, y, mode: "lines", name: `layer ${layer}`, line: { width: 1, color } };
  });
  if (threshold !== undefined) {
    data.push({
      x: [0, lane.run.context],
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
  const data = [{ type: "bar", y, marker: { color: theme().kept } }];
  return {
    data,
    layout: chart("Budgets for the context", axis("layer"), axis("tokens kept", { range: [0, context] })),
  };
}
