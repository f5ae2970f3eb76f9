// The draft's lanes at deployment scale: computed from a model's shape, with no run.

import { field, fileButton, fill, h, hint, numberInput, row, setChoices, setValue, table, typed } from "../lib/dom.js";
import { bytes, sizeShare, whole } from "../lib/format.js";
import { debounce } from "../lib/timers.js";
import { lanesOf, readNumber } from "../state/draft.js";
import { sliderView } from "../views/slider.js";
import { statusLine } from "../views/status.js";

const LABELS = {
  tokens: "Tokens in each context",
  newTokens: "Tokens of questions and answers",
  batch: "Contexts at once",
  memory: "Memory for caches, GB",
};

/** @param {ScaleFigures[]} figures */
function breakdownTable(figures) {
  const rows = figures[0]?.breakdown.map(({ name }, at) => [
    name,
    ...figures.map((lane) => bytes(lane.breakdown[at].lane_bytes)),
  ]);
  return rows && table(["Contexts alone, by layers (KV heads × head_dim)", ...figures.map((lane) => lane.title)], rows);
}

/** @param {Store} store @param {Api} api @param {Comparing} comparing */
export function calculatorPanel(store, api, comparing) {
  const { settings } = store;
  /** @param {Partial<ScaleDraft>} changes */
  const edit = (changes) => store.update({ scale: { ...store.state.scale, ...changes } });
  const shapes = () => ({ ...settings.shapes, ...store.state.scale.uploaded });
  const model = h("select", { id: "scale-model", onchange: ({ target }) => edit({ shape: target.value }) });
  const numbers = /** @type {const} */ (["tokens", "newTokens", "batch", "memory"]).map((name) => {
    const input = numberInput({ id: `scale-${name}`, oninput: ({ target }) => edit({ [name]: typed(target) }) });
    store.watch(
      ({ scale }) => [scale[name]],
      ({ scale }) => setValue(input, scale[name]),
    );
    return field(LABELS[name], input);
  });
  const results = h("div", { id: "scale-results", class: "kv-scroll" });
  const breakdown = h("div", { id: "scale-breakdown", class: "kv-scroll" });
  let asked = 0;

  const compute = store.guard("scale", async () => {
    const [{ draft, scale }, mine] = [store.state, ++asked];
    const lanes = lanesOf(draft, settings);
    const [tokens, new_tokens, batch] = /** @type {const} */ (["tokens", "newTokens", "batch"]).map((name) =>
      readNumber(`“${LABELS[name]}”`, scale[name], { type: "int", ...settings.scaleLimits[name] }),
    );
    const limits = { low: 0.001, high: 1e9, type: "float" };
    const memory = scale.memory && `${readNumber(`“${LABELS.memory}”`, scale.memory, limits).toFixed(9)} GB`;
    /** @type {ScaleFigures[]} */
    const figures = await api.call("scale", { lanes, shape: shapes()[scale.shape], tokens, new_tokens, batch, memory });
    if (mine !== asked) return;
    const rows = figures.map((lane) => {
      const name = lane.title;
      if (lane.refusal) return [name, lane.refusal];
      const fits = lane.lane_fits ? [lane.lane_fits.tokens, lane.lane_fits.users] : [];
      const sizes = [
        bytes(lane.held_bytes),
        sizeShare(lane.held_bytes / lane.full_held_bytes),
        sizeShare(lane.lane_bytes / lane.full_bytes),
        bytes(lane.full_held_bytes),
      ];
      return [name, ...sizes, ...fits.map((most) => (most === null ? "any number" : whole(most)))];
    });
    const fitting = memory
      ? [`Tokens that fit, in each of ${whole(batch)}`, `Users that fit, with ${whole(tokens)} tokens`]
      : [];
    fill(results, table(["Lane", "Holds in all", "Of the full cache", "Text size", "Full cache", ...fitting], rows));
    fill(breakdown, breakdownTable(figures.filter((lane) => !lane.refusal)));
    for (const part of [results, breakdown]) part.classList.remove("kv-stale");
    store.say("scale");
  });
  const computeSoon = debounce(compute, 80);
  store.watch(
    ({ draft, scale, tab }) => [draft.lanes, draft.percent, draft.bySize, draft.wrongPercent, scale, tab],
    ({ scale, tab }) => {
      if (tab !== "calculator") return;
      setChoices(
        model,
        Object.keys(shapes()).map((name) => [name, name]),
        scale.shape,
      );
      asked++;
      for (const part of [results, breakdown]) part.classList.add("kv-stale");
      computeSoon();
    },
  );
  // A table that could not be computed again belongs to other numbers.
  store.watch(
    ({ status }) => [status.scale],
    ({ status }) => status.scale?.state === "error" && [results, breakdown].forEach((part) => fill(part)),
  );

  const upload = store.guard("scale", async (/** @type {File} */ file) => {
    edit({
      uploaded: { ...store.state.scale.uploaded, [file.name]: (await api.upload("config", file)).content },
      shape: file.name,
    });
  });
  return [
    h("h2", {}, "How much memory would this take on a large model?"),
    hint(
      "The Compare tab's lanes, computed from a model's shape at 16 bits. Nothing is run, so this says nothing of the answers at that scale.",
    ),
    row(field("Model", model), fileButton("Load a config.json", "upload-config", ".json", upload), numbers),
    sliderView(store, comparing, "scale-ratio"),
    statusLine(store, "scale", undefined, true),
    results,
    breakdown,
  ];
}
