// Drift, perplexity and bytes against ratio, for the visitor's own prompt.

import { Status, button, field, fold, h, hint, row, setChoices, size } from "./dom.js";
import { Plot, SERIES, axis, chart, plain, theme } from "./plot.js";

const MEASURES = [
  ["Sweep: drift", "KL from the full cache", (point) => point.drift, "linear"],
  ["Sweep: perplexity", "of the full cache's answer", (point) => point.perplexity, "log"],
  ["Sweep: bytes", "MB", (point) => point.cache_bytes / 1e6, "linear"],
];

/** `adopt(lane)` puts a point into the comparison. */
export function sweepPanel(form, server, adopt) {
  const status = new Status("sweep-status");
  const verdict = h("p", { id: "recommendation", class: "kv-verdict" });
  const answer = hint();
  const choice = h("select", { id: "sweep-point" });
  const loader = row(field("Point", choice), button("Load into the comparison", () => adopt(sweep.points[choice.value].lane)));
  loader.hidden = true;
  let sweep = null;

  function figure(name, unit, valueOf, type) {
    if (!sweep) return null;
    const lines = Map.groupBy(sweep.points, ({ lane }) => JSON.stringify([lane.strategy, lane.options]));
    const data = [...lines.values()].map((points, at) => {
      const { strategy, options } = points[0].lane;
      const shown = Object.entries(options).map(([option, value]) => (Array.isArray(value) ? option : `${option} ${value}`));
      const color = SERIES[at % SERIES.length];
      const shape = ["circle", "square", "diamond", "triangle-up"][at % 4];
      return {
        name: plain([form.strategies[strategy].title, ...shown].join(", ")),
        x: points.map((point) => 100 * point.achieved_ratio),
        y: points.map(valueOf),
        customdata: points.map((point) => sweep.points.indexOf(point)),
        hovertext: points.map((point) => `${plain(point.name)}<br>${valueOf(point).toPrecision(3)}`),
        hoverinfo: "text", mode: "lines+markers", line: { color },
        marker: { size: 9, color, symbol: points.map((point) => (point.same_answer ? shape : `${shape}-open`)) },
      };
    });
    const full = valueOf(sweep.full);
    data.push({ name: "Full", x: [0, 100], y: [full, full], mode: "lines", hoverinfo: "skip", line: { dash: "dot", width: 1, color: theme().ink } });
    return { data, layout: chart(name, axis("removed, %", { range: [-3, 100] }), axis(unit, { type, rangemode: "tozero" })) };
  }

  const events = { plotly_click: ({ points }) => adopt(sweep.points[points[0].customdata].lane) };
  const plots = MEASURES.map((measure) => new Plot(() => figure(...measure), { name: measure[0], events }));

  const start = status.guard(() =>
    server.perform({ kind: "sweep", request: form.request }, status, (messages) => {
      if (!messages.length) return;
      sweep = messages.at(-1);
      status.busy("Sweeping", sweep.fraction);
      verdict.textContent = sweep.recommendation ?? "";
      answer.textContent = `The full cache's answer: ${sweep.answer}`;
      setChoices(choice, sweep.points.map((point, at) => [at, `${point.name}, ${size(point.cache_bytes)}${point.same_answer ? ", same answer" : ""}`]));
      loader.hidden = !sweep.points.length;
      plots.forEach((plot) => plot.draw());
    }),
  );
  return fold(
    "sweep", "Which strategy, at what ratio? Sweep this prompt",
    hint("Runs the chosen strategies at seven ratios from one prefill, with the full cache's answer forced. A filled point gives that answer word for word. Click a point to load it into the comparison."),
    row(button("Run the sweep", start, { id: "run-sweep" }), status.element),
    h("div", { class: "kv-charts" }, plots.map((plot) => plot.element)),
    answer, verdict, loader,
  );
}
