// What a lane costs: its time when it runs alone, and its bytes at deployment scale.

import { Status, button, field, fileButton, fill, fold, h, hint, numberInput, row, setChoices, table } from "./dom.js";

export function alonePanel(form, server) {
  const status = new Status("alone-status");
  const results = h("div", { id: "alone-results" });
  const start = status.guard(() => {
    const rows = [];
    return server.perform({ kind: "alone", request: form.request }, status, (messages) => {
      if (!messages.length) return;
      rows.push(...messages.map((lane) => [lane.name, `${lane.first_token_s.toFixed(2)} s`, lane.step_ms ? `${lane.step_ms.toFixed(1)} ms` : "–"]));
      status.busy("Timing");
      fill(results, table(["Lane", "First token", "Median step"], rows));
    });
  });
  return fold(
    "alone", "Time each lane alone",
    hint("In the comparison all lanes share every step, so none has a time of its own. This runs each by itself, with its own prefill and without drift."),
    row(button("Time each lane", start, { id: "run-alone" }), status.element), results,
  );
}

export function calculatorPanel(settings, server, board) {
  const status = new Status("scale-status");
  const shapes = new Map(Object.entries(settings.shapes));
  const model = h("select", { id: "scale-model" });
  const list = (chosen) => setChoices(model, [...shapes.keys()].map((name) => [name, name]), chosen);
  const [tokens, batch] = [numberInput(32768, { id: "scale-tokens", min: 1 }), numberInput(8, { id: "scale-batch", min: 1 })];
  const results = h("div", { id: "scale-results" });
  let asked = 0;

  const draw = status.guard(async () => {
    if (!element.open) return;
    if (!board.run) return fill(results, hint("Generate first: each lane's achieved ratio is then scaled up."));
    const [[layers, kv_heads, head_dim], { lanes }, mine] = [shapes.get(model.value), board.run, ++asked];
    const shape = { layers, kv_heads, head_dim, tokens: +tokens.value, batch: +batch.value };
    const lines = await server.call("scale", { lanes: lanes.map((lane) => ({ ...shape, ratio: lane.mask.achieved, bits: lane.bits ?? null })) });
    if (mine !== asked) return;
    status.say();
    fill(results, table(["Lane", "Cache"], lines.map((line, at) => [lanes[at].strategy.title, line])));
  });
  const upload = status.guard(async (file) => {
    shapes.set(file.name, await server.upload("config", file));
    list(file.name);
    await draw();
  });
  const controls = row(field("Model", list()), fileButton("Load a config.json", "upload-config", ".json", upload), field("Tokens", tokens), field("Batch", batch));
  controls.addEventListener("change", draw);
  const element = fold("calculator", "Scale it to a deployment (computed)", controls, status.element, results);
  element.addEventListener("toggle", draw);
  return { element, draw };
}
