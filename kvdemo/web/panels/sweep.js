// Every chosen strategy at seven ratios, for the visitor's own prompt.

import { showQuestion } from "../actions/asking.js";
import { Plot, axis, chart, lineOf, plain, theme } from "../charts/plot.js";
import { button, field, h, hint, row, setChoices, setText } from "../lib/dom.js";
import { bytes, listed, quoted, sizeShare } from "../lib/format.js";
import { toPercent } from "../lib/numbers.js";
import { wordsFor } from "../runs/strip_cells.js";
import { differences, followsSlider, hasSize, sliderOf, takesAmount, toRequest } from "../state/draft.js";
import { studyControls } from "./study_controls.js";

/** @type {[string, string, (point: SweepPoint) => number, string][]} */
const MEASURES = [
  ["Sweep: memory held", "in all, % of the full cache", (point) => 100 * point.held_share, "linear"],
  ["Sweep: drift", "KL from the full cache", (point) => point.drift, "linear"],
  ["Sweep: perplexity", "of the full cache's answer", (point) => point.perplexity, "log"],
];

/** Lanes with one key make one line. @param {LaneSpec} lane */
const keyOf = (lane) => JSON.stringify([lane.strategy, fixedOptions(lane)]);
/** KIVI and TurboQuant have no ratio, so their lines run over their bits. @param {LaneSpec} lane */
const fixedOptions = ({ strategy, options }) =>
  Object.entries(options)
    .filter(([name]) => name !== "bits" || !["kivi", "turboquant"].includes(strategy))
    .sort();

/** @param {SweepMessage} sweep @param {Outcome} outcome */
const wordsOn = ({ full }, outcome) =>
  wordsFor(outcome, full.outcome === "reference" ? { basis: "full cache" } : null).words;

/** It sticks to the top of the screen, so a press brings the panel into view. It closes only a panel that is in view.
 * @param {HTMLElement} panel */
export function sweepButton(panel) {
  function press() {
    const { top } = panel.getBoundingClientRect();
    panel.hidden = !panel.hidden && top >= element.getBoundingClientRect().top && top < innerHeight;
    element.ariaExpanded = `${!panel.hidden}`;
    if (!panel.hidden) panel.scrollIntoView({ block: "nearest" });
  }
  const element = button("Sweep", press, {
    id: "show-sweep",
    title: "Find the smallest cache that keeps the answer",
    "aria-expanded": "false",
    "aria-controls": panel.id,
  });
  return element;
}

/** @param {Store} store @param {Studying} studying @param {Editing} editing @param {Comparing} comparing */
export function sweepPanel(store, studying, editing, comparing) {
  const { settings } = store;
  const latest = () => store.state.sweep?.messages.at(-1);
  const [subject, answer] = [hint(), hint()];
  const advice = h("p", { id: "recommendation", class: "kv-sentence" });
  const choice = h("select", { id: "sweep-point" });

  /** Put a point into the comparison, in place of the lane that it came from. @param {number} index */
  function adopt(index) {
    const lane = latest()?.points[index]?.lane;
    if (!lane) return;
    const { lanes, percent, bySize } = store.state.draft;
    const alike = lanes.filter((other) => keyOf(other) === keyOf(lane));
    const source = alike.find((other) => followsSlider(other, settings)) ?? alike[0];
    const at = source ? lanes.indexOf(source) : Math.min(3, lanes.length);
    const moves = takesAmount(lane, settings) && sliderOf(lane) !== null;
    editing.overwrite({
      lanes: lanes.toSpliced(at, 1, lane),
      percent: moves ? toPercent(sliderOf(lane) ?? 0) : percent,
      bySize: moves ? hasSize(lane) : bySize,
      wrongPercent: null,
      ratio_changes: [],
    });
    showQuestion(store, null); // the sweep is of the form's own question
    if (!settings.metered) comparing.generate();
  }

  const events = { plotly_click: (/** @type {any} */ { points }) => adopt(points[0].customdata) };
  const plots = MEASURES.map(
    (measure) =>
      new Plot(() => figure(latest(), store.state.sweep?.draft.lanes ?? [], ...measure), { name: measure[0], events }),
  );
  const results = h(
    "div",
    { class: "kv-results" },
    advice,
    row(
      field("Point", choice),
      button("Load into the comparison", () => adopt(+choice.value), { id: "load-point" }),
    ),
    answer,
    h(
      "div",
      { class: "kv-charts" },
      plots.map((plot) => plot.element),
    ),
    hint(
      "A filled point keeps the answer; click one to load it. Drift and perplexity are measured with the full cache's answer forced: lower is closer to it.",
    ),
  );

  store.watch(
    ({ sweep }) => [sweep],
    () => {
      const sweep = latest();
      if (!sweep) return;
      setText(advice, sweep.recommendation ?? "");
      const { suggested } = store.state.sweep ?? {};
      const judged = suggested ? `Judged by “${suggested}”, which was suggested from the text. ` : "";
      setText(answer, `${judged}The full cache's reply: ${sweep.answer}`);
      /** @param {SweepPoint} point */
      const describe = ({ name, held_share, held_bytes, outcome }) =>
        `${name}: ${bytes(held_bytes)} in all, ${sizeShare(held_share)} of the full cache, ${wordsOn(sweep, outcome)}`;
      setChoices(
        choice,
        sweep.points.map((point, at) => [at, describe(point)]),
        sweep.best ?? 0,
      );
      plots.forEach((plot) => plot.draw());
    },
  );
  store.watch(
    ({ draft }) => [draft.lanes, draft.question],
    ({ draft: { lanes, question } }) => {
      const titles = new Set(
        lanes
          .filter((lane) => lane.strategy !== "full")
          .map(({ strategy }) => settings.strategies[strategy]?.title ?? strategy),
      );
      const asked = question ? `, which asks ${quoted(question.slice(0, 200))}` : "";
      setText(subject, `Tries ${listed([...titles]) || "your strategies"} at seven ratios on your text${asked}.`);
    },
  );
  const controls = studyControls(store, studying, "sweep", {
    label: "Run the sweep",
    order: () => ({ request: toRequest(store.state.draft, settings) }),
    changes: ({ draft }) =>
      differences(draft, store.state.draft, settings, (lanes) => [...new Set(lanes.map(keyOf))].sort()),
    results,
  });
  return [subject, controls];
}

/** @param {SweepMessage | undefined} sweep @param {LaneSpec[]} lanes @param {string} title @param {string} unit
 * @param {(point: SweepPoint) => number} valueOf @param {string} type @returns {Figure | null} */
function figure(sweep, lanes, title, unit, valueOf, type) {
  if (!sweep) return null;
  const bySize = sweep.points.some(({ lane }) => hasSize(lane));
  const lines = [...Map.groupBy(sweep.points, ({ line }) => line)].map(([name, points]) => {
    const { line, symbol } = lineOf(Math.max(0, lanes.map(keyOf).indexOf(keyOf(points[0].lane))));
    const kept = points.map(({ outcome }) => outcome === "kept");
    return {
      name: plain(name),
      x: points.map((point) => 100 * (bySize ? point.size : point.achieved_ratio)),
      y: points.map(valueOf),
      customdata: points.map((point) => sweep.points.indexOf(point)),
      hovertext: points.map(
        (point) => `${plain(point.name)}<br>${valueOf(point).toPrecision(3)}, ${wordsOn(sweep, point.outcome)}`,
      ),
      hoverinfo: "text",
      mode: "lines+markers",
      line,
      marker: {
        size: 9,
        color: kept.map((keeps) => (keeps ? theme().holds : theme().ink)),
        symbol: kept.map((keeps) => (keeps ? symbol : `${symbol}-open`)),
      },
    };
  });
  const y = [valueOf(sweep.full), valueOf(sweep.full)];
  const full = {
    name: "Full cache",
    x: [0, 100],
    y,
    mode: "lines",
    hoverinfo: "skip",
    line: { width: 1, color: theme().ink },
  };
  return {
    data: [...lines, full],
    layout: chart(
      title,
      bySize ? axis("text size, %", { range: [103, 0] }) : axis("text removed, %", { range: [-3, 100] }),
      axis(unit, { type, rangemode: "tozero", minorloglabels: "complete" }),
    ),
  };
}
