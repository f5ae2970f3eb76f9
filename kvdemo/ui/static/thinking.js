// Deep-Thinking step by step: how the cache moves, and what that does to labelled examples.

import { Status, button, field, fileButton, fold, h, hint, numberInput, row } from "./dom.js";
import { Plot, VIRIDIS, axis, chart, plain, spread } from "./plot.js";

const STEPS = 12;

export function thinkingPanel(form, server, board) {
  const status = new Status("think-status");
  const verdict = h("p", { id: "verdict", class: "kv-verdict" });
  const source = h("span", { class: "kv-hint" }, "Built-in reviews, model-written and model-labelled.");
  const controls = form.strategies.deep_thinking.options.map(({ name, low, high, type, default: usual }) => [
    name, numberInput(name === "steps" ? STEPS : usual, { id: `think-${name}`, min: low, max: high, step: type === "int" ? 1 : "any" }),
  ]);
  let thoughts = [];
  let norms = []; // of the study or of a lane, whichever ran last
  let examples = null;

  const stepAxis = (count) => axis("step", { dtick: Math.ceil(count / 10) });
  const moves = (part) => () => {
    if (norms.length < 2) return null;
    const z = norms[0].key_norm.map((_, layer) => norms.slice(1).map((step) => (100 * step[`${part}_move`][layer]) / step[`${part}_norm`][layer]));
    const hovertemplate = "step %{x}, layer %{y}: %{z:.3f}%<extra></extra>";
    const data = [{ type: "heatmap", z, x0: 2, dx: 1, zmin: 0, colorscale: spread(VIRIDIS), colorbar: { thickness: 10, ticksuffix: "%" }, hovertemplate }];
    return { data, layout: chart(`How far ${part}s move, against their norm`, stepAxis(norms.length), axis("layer", { autorange: "reversed" })) };
  };
  const lines = (title, series) => () => {
    if (!thoughts.length) return null;
    const data = series().map(([name, valueOf], at) => ({
      name: plain(name), x: thoughts.map((thought) => thought.step), y: thoughts.map(valueOf), mode: "lines+markers", marker: { symbol: at },
    }));
    return { data, layout: chart(title, stepAxis(thoughts.length), axis("", { tickformat: ".0%" })) };
  };
  const labels = () => Object.keys(thoughts[0].probabilities).map((label) => [label, (thought) => thought.probabilities[label]]);
  const halves = () => [["half for choosing", (thought) => thought.choosing], ["half for reporting", (thought) => thought.reporting]];
  const plots = Object.entries({
    keys: moves("key"), values: moves("value"), labels: lines("Mean probability of each label", labels), accuracy: lines("Accuracy", halves),
  }).map(([name, figure]) => new Plot(figure, { name: `Deep-Thinking: ${name}`, id: `think-${name}` }));
  const draw = () => plots.forEach((plot) => plot.draw());

  const start = status.guard(() => {
    const options = Object.fromEntries(controls.map(([name, input]) => [name, +input.value]));
    const request = { model: form.values.model, seed: form.values.seed, context: "unused", lanes: [{ strategy: "deep_thinking", options }] };
    return server.perform({ kind: "think", request, examples }, status, (messages) => {
      if (!messages.length) return;
      thoughts = [...(messages[0].step > 1 ? thoughts : []), ...messages];
      norms = thoughts.map((thought) => thought.norms);
      status.busy(`Step ${thoughts.length} of ${options.steps}`);
      verdict.textContent = `${request.model}: ${thoughts.at(-1).verdict}`;
      draw();
    });
  });
  const upload = status.guard(async (file) => {
    examples = await server.upload("examples", file);
    source.textContent = `${examples.length} examples from ${file.name}.`;
    status.say();
  });
  const element = fold(
    "thinking", "Deep-Thinking, step by step",
    hint("Deep-Thinking rereads a few demonstrations and refines their cache. This draws one demonstration per label with the seed, and tests every step on the other examples. Your own file needs a text and a label column."),
    row(controls.map(([name, input]) => field(name, input)), fileButton("Use my examples", "upload-examples", ".csv,.tsv,.jsonl,.json,.txt", upload), source),
    row(button("Run the study", start, { id: "run-think" }), status.element),
    h("div", { class: "kv-charts" }, plots.map((plot) => plot.element)),
    verdict,
  );

  /** Show the moves of the comparison's own Deep-Thinking lane, if it has one. */
  function follow() {
    const lane = board.run.lanes.find(({ spec, details }) => spec.strategy === "deep_thinking" && details?.steps);
    if (!lane) return;
    [thoughts, norms] = [[], lane.details.steps];
    verdict.textContent = "These are the moves of the comparison's Deep-Thinking lane.";
    draw();
  }
  return { element, follow };
}
