// PrefixKV's search: each layer's cumulative importance, the common threshold, and the budgets that result.

import { fold, h, hint, range } from "./dom.js";
import { rowsOf, tally } from "./maps.js";
import { Plot, SERIES, axis, chart, theme } from "./plot.js";

export function budgetsPanel(board) {
  const find = () => board.run?.lanes.find((lane) => lane.spec.strategy === "prefixkv" && lane.plot);
  const note = hint();

  /** The lane's percent, and what each layer keeps of the context there. */
  function state() {
    const lane = find();
    if (!lane) return null;
    const { run, preview } = lane;
    const percent = lane.previewed ?? Math.round(100 * lane.ratio);
    const moved = lane.previewed !== null || lane.ratio !== lane.spec.ratio;
    const first = { held: lane.kept, kept: lane.kept, stride: run.context, seen: run.context };
    const kept = range(run.layers).map((layer) =>
      moved && preview ? preview.counts[percent * run.rows + layer * run.heads] : tally(first, run.context, rowsOf(run, layer, 0), 0, run.context).now,
    );
    return { ...lane.plot, kept, threshold: lane.spec.budget ? undefined : lane.plot.thresholds?.[percent], context: run.context };
  }

  const curves = new Plot(() => {
    const shown = state();
    if (!shown) return null;
    const { tokens, cumulative, threshold, context } = shown;
    const data = cumulative.map((y, layer) => ({
      x: tokens, y, mode: "lines", name: `layer ${layer}`, line: { width: 1, color: `rgba(30,136,200,${0.25 + (0.75 * layer) / cumulative.length})` },
    }));
    if (threshold !== undefined) data.push({ x: [0, context], y: [threshold, threshold], mode: "lines", name: "threshold", line: { color: SERIES[1], width: 2 } });
    const title = threshold === undefined ? "Cumulative importance" : `Cumulative importance, threshold ${threshold.toFixed(3)}`;
    return { data, layout: chart(title, axis("a layer's best tokens"), axis("share of its importance", { range: [0, 1.02] }), { showlegend: false }) };
  }, { name: "PrefixKV: cumulative importance", id: "importance" });

  const bars = new Plot(() => {
    const shown = state();
    const data = shown && [{ type: "bar", y: shown.kept, marker: { color: theme().kept } }];
    return shown && { data, layout: chart("Budgets", axis("layer"), axis("tokens kept", { range: [0, shown.context] })) };
  }, { name: "PrefixKV: budgets", id: "layer-budgets" });

  const element = fold("budgets", "PrefixKV's budget search", note, h("div", { class: "kv-charts" }, curves.element, bars.element));
  function draw() {
    note.textContent = find()
      ? "Each line is a layer, stronger for later ones. A layer keeps the tokens that it needs to reach the common threshold, so one that spreads its attention gets a larger budget. Both plots follow the slider."
      : "Generate with a PrefixKV lane to see its search.";
    if (element.open) [curves, bars].forEach((plot) => plot.draw());
  }
  element.addEventListener("toggle", draw);
  draw();
  return { element, draw };
}
