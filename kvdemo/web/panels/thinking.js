// Deep-Thinking step by step: how the cache moves, and what that does to labelled examples.

import { Plot, axis, chart, lineOf, plain, ramp, theme } from "../charts/plot.js";
import { button, field, fileButton, h, hint, numberInput, row, setText, setValue, typed } from "../lib/dom.js";
import { outOfDate } from "../lib/format.js";
import { onShow, resultsAndInputs, staleInputs } from "../state/derived.js";
import { readNumber } from "../state/draft.js";
import { studyControls } from "./study_controls.js";

const ABOUT =
  "Deep-Thinking removes nothing: it refines the cache of a few demonstrations by further passes. This study draws one demonstration " +
  "per label, and tests every step on the other examples. It uses the Compare tab's model and seed. Your own file needs a text and a label column.";

/** @param {StrategyOption} option */
const labelOf = ({ name }) => name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");
/** @param {StudyDraft} study @param {StrategyOption} option */
const textOf = (study, option) => study.options[option.name] ?? `${option.default}`;

/** @param {Store} store @param {Api} api @param {Studying} studying */
export function thinkingPanel(store, api, studying) {
  const options = store.settings.strategies.deep_thinking.options.filter(({ choices }) => !choices); // no formats
  const thoughts = () => store.state.think?.messages ?? [];
  const verdict = h("p", { id: "think-verdict", class: "kv-sentence" });
  const labels = () =>
    Object.keys(thoughts()[0].probabilities).map((label) => ({
      name: label,
      y: thoughts().map((one) => one.probabilities[label]),
    }));
  const halves = () =>
    /** @type {const} */ (["choosing", "reporting"]).map((half) => ({
      name: `half for ${half}`,
      y: thoughts().map((one) => one[half]),
    }));
  const plots = [
    named("accuracy", () => (thoughts().length ? lines("Accuracy", halves()) : null)),
    named("labels", () => (thoughts().length ? lines("Mean probability of each label", labels()) : null)),
    ...["key", "value"].map((part) =>
      named(`${part}s`, () =>
        moves(
          part,
          thoughts().map((one) => one.norms),
        ),
      ),
    ),
  ];
  store.watch(
    ({ think }) => [think],
    ({ think }) => {
      setText(
        verdict,
        think
          ? `${think.draft.model}, ${think.messages.length} ${think.messages.length > 1 ? "steps" : "step"}: ${think.messages.at(-1)?.verdict}`
          : "",
      );
      plots.forEach((plot) => plot.draw());
    },
  );

  function order() {
    const { draft, study } = store.state;
    const values = options.map((option) => [
      option.name,
      readNumber(`“${labelOf(option)}”`, textOf(study, option), option),
    ]);
    const seed = readNumber("“Seed”", draft.seed, { ...store.settings.numbers.seed, type: "int" });
    const lanes = [{ strategy: "deep_thinking", options: Object.fromEntries(values) }];
    return { request: { model: draft.model, seed, context: "unused", lanes }, examples: study.file?.examples };
  }

  /** @param {StudyResult<unknown>} result */
  function changes({ draft, study }) {
    const now = store.state;
    const edited = options.filter((option) => textOf(study, option) !== textOf(now.study, option));
    const names = [
      draft.model !== now.draft.model && "the model",
      draft.seed !== now.draft.seed && "the seed",
      study.file !== now.study.file && "the examples",
    ];
    return [
      ...names.filter((name) => name !== false),
      ...edited.map((option) => `the ${labelOf(option).toLowerCase()}`),
    ];
  }

  const results = h(
    "div",
    { class: "kv-results" },
    verdict,
    h(
      "div",
      { class: "kv-charts" },
      plots.map((plot) => plot.element),
    ),
  );
  return [
    hint(ABOUT),
    studyInputs(store, api, options),
    studyControls(store, studying, "think", { label: "Run the study", order, changes, results }),
    laneMoves(store),
  ];
}

/** @param {Store} store @param {Api} api @param {StrategyOption[]} options */
function studyInputs(store, api, options) {
  /** @param {Partial<StudyDraft>} changes */
  const edit = (changes) => store.update({ study: { ...store.state.study, ...changes } });
  const boxes = options.map((option) => {
    const input = numberInput({ id: `think-${option.name}` });
    input.addEventListener("input", () =>
      edit({ options: { ...store.state.study.options, [option.name]: typed(input) } }),
    );
    store.watch(
      ({ study }) => [study],
      ({ study }) => setValue(input, textOf(study, option)),
    );
    return field([labelOf(option), h("small", {}, option.help)], input);
  });
  const upload = store.guard("think", async (/** @type {File} */ file) => {
    const { content: examples, warnings } = await api.upload("examples", file);
    edit({ file: { name: file.name, examples } });
    store.say("think", warnings.join(" "));
  });
  const [source, builtIn] = [
    h("span", { class: "kv-hint" }),
    button("Use the built-in reviews", () => edit({ file: null })),
  ];
  store.watch(
    ({ study }) => [study.file],
    ({ study: { file } }) => {
      setText(
        source,
        file
          ? `${file.examples.length} examples from ${file.name}.`
          : "Built-in reviews, model-written and model-labelled.",
      );
      builtIn.hidden = !file;
    },
  );
  return [row(boxes), row(fileButton("Use my examples", "upload-examples", null, upload), builtIn, source)];
}

/** The moves of the comparison's own Deep-Thinking lane, if it has one. @param {Store} store */
function laneMoves(store) {
  /** @returns {Norms[] | undefined} */
  const norms = () =>
    onShow(store)?.columns.find(({ lane }) => lane.start.spec.strategy === "deep_thinking")?.lane.result?.details
      ?.steps;
  const plots = ["key", "value"].map((part) => named(`lane-${part}s`, () => moves(part, norms() ?? [])));
  const mark = h("p", { class: "kv-stale-mark" });
  const element = h(
    "div",
    { class: "kv-results" },
    h("h3", {}, "The comparison's Deep-Thinking lane"),
    mark,
    h(
      "div",
      { class: "kv-charts" },
      plots.map((plot) => plot.element),
    ),
  );
  store.watch(resultsAndInputs, () => {
    element.hidden = !norms();
    setText(mark, outOfDate(staleInputs(store)));
    plots.forEach((plot) => plot.draw());
  });
  return element;
}

/** @param {string} name @param {() => Figure | null} figure */
const named = (name, figure) =>
  new Plot(figure, { name: `Deep-Thinking: ${name}`, attributes: { id: `think-${name}` } });
/** @param {number} count */
const stepAxis = (count) => axis("step", { dtick: Math.ceil(count / 10) });

/** @param {string} title @param {{name: string, y: number[]}[]} series @returns {Figure} */
function lines(title, series) {
  const data = series.map(({ name, y }, at) => ({
    name: plain(name),
    x0: 1,
    dx: 1,
    y,
    mode: "lines+markers",
    line: lineOf(at).line,
    marker: { symbol: lineOf(at).symbol },
  }));
  return {
    data,
    layout: chart(title, stepAxis(series[0].y.length), axis("share", { tickformat: ".0%", range: [-0.03, 1.03] })),
  };
}

/** @param {string} part "key" or "value" @param {Norms[]} norms @returns {Figure | null} */
function moves(part, norms) {
  if (norms.length < 2) return null;
  const z = norms[0].key_norm.map((_, layer) =>
    norms.slice(1).map((step) => (100 * step[`${part}_move`][layer]) / step[`${part}_norm`][layer]),
  );
  const hovertemplate = "step %{x}, layer %{y}: %{z:.3f}%<extra></extra>";
  const data = [
    {
      type: "heatmap",
      z,
      x0: 2,
      dx: 1,
      zmin: 0,
      colorscale: ramp(theme().errors),
      colorbar: { thickness: 10, ticksuffix: "%" },
      hovertemplate,
    },
  ];
  return {
    data,
    layout: chart(
      `How far ${part}s move, against their norm`,
      stepAxis(norms.length),
      axis("layer", { autorange: "reversed" }),
    ),
  };
}
