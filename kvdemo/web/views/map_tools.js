// Under the cards: the key to the colours, and the attention and zoom that all maps share.

import { MOST_ERROR, dragZooms, maskKinds } from "../charts/maps.js";
import { button, field, fill, h, numberInput, setChoices, setText } from "../lib/dom.js";
import { percent } from "../lib/format.js";
import { range } from "../lib/numbers.js";
import { attentionOf } from "../runs/attention.js";
import { outgrowsWindow } from "../runs/windows.js";
import { comparisonOnShow, onShow, resultsAndInputs } from "../state/derived.js";

/** @param {string} kind @param {string} words */
const key = (kind, words) => h("span", {}, h("i", { class: `kv-key-${kind}` }), words);

/** @param {Store} store */
export function mapTools(store) {
  const scope = h("select", { id: "scope", "aria-label": "Whose attention", onchange: () => chooseScope() });
  /** @type {HTMLSelectElement} */
  const head = h("select", {
    id: "head",
    "aria-label": "Head",
    onchange: () => store.look({ head: head.value === "" ? null : +head.value }),
  });
  const ends = ["from", "to"].map((end) =>
    numberInput({ id: `zoom-${end}`, "aria-label": `Positions ${end}`, onchange: typeZoom }),
  );
  const showAll = button("Show all", () => store.look({ positions: null, steps: null }), { id: "zoom-reset" });
  const zoom = h(
    "span",
    { class: "kv-zoom", title: dragZooms() && "Or drag across a map" },
    field("Positions", ends),
    showAll,
  );
  const [legend, note] = [h("div", { class: "kv-legend" }), h("p", { class: "kv-hint", id: "scope-note" })];
  const element = h("div", { class: "kv-tools" }, legend, h("div", { class: "kv-row" }, scope, head, zoom), note);

  function chooseScope() {
    const layer = /\d/.test(scope.value) ? +scope.value : null;
    const stays = layer !== null && onShow(store)?.run.prompt.layers.rowsOf(layer, store.state.view.head).length;
    store.look({ layer, mean: scope.value === "mean", ...(!stays && { head: null }) });
  }

  function typeZoom() {
    const last = (onShow(store)?.run.start.end ?? 1) - 1;
    const [from, to] = ends.map((input) => Math.min(last, Math.max(0, Math.round(+input.value) || 0)));
    store.look({ positions: [from, Math.max(from, to) + 1] });
  }

  /** @param {HTMLSelectElement} select @param {[string | number, string][]} choices @param {string | number} chosen */
  function offer(select, choices, chosen) {
    if (select.dataset.offered !== `${choices}`) setChoices(select, choices).dataset.offered = `${choices}`;
    select.value = `${chosen}`;
  }

  store.watch(
    (state) => [...resultsAndInputs(state), state.view, state.slices],
    ({ view }) => {
      const [comparison, shown] = [comparisonOnShow(store), onShow(store)];
      if (!comparison || !shown) return;
      const { run, columns } = shown;
      const { layers, layer_heads } = run.prompt;
      /** @param {number} at @param {string} name @returns {[number, string]} */
      const numbered = (at, name) => [at, `${name} ${at}`];
      // A saved run has every head's mask, but its attention only over all of them.
      const each = layers.attending.map((at) => numbered(at, run.origin === "saved" ? "Mask of layer" : "Layer"));
      offer(
        scope,
        [["peak", "Strongest head"], ["mean", "Mean of all heads"], ...each],
        view.layer ?? (view.mean ? "mean" : "peak"),
      );
      head.hidden = view.layer === null;
      offer(
        head,
        [["", "All heads"], ...range(layer_heads[view.layer ?? -1] ?? 0).map((at) => numbered(at, "Head"))],
        view.head ?? "",
      );
      const [first, stop] = view.positions ?? [0, comparison.positions];
      [first, stop - 1].forEach((value, at) => document.activeElement === ends[at] || (ends[at].value = `${value}`));
      showAll.hidden = !view.positions && !view.steps;

      const { logarithmic, shortfall } = attentionOf(columns[0].lane, view, store.settings);
      setText(note, shortfall);
      const kinds = columns.map((column) => maskKinds(column)[0]);
      const keys = [
        ["kept", kinds.includes("bits") ? "kept in 16 bits" : "kept"],
        ...(kinds.includes("bits") ? [8, 4, 2].map((bits) => [`bits-${bits}`, `${bits}`]) : []),
        ["pruned", "removed"],
        kinds.includes("errors") && ["errors", `error, to ${percent(MOST_ERROR)}`],
        ["looks", logarithmic ? "attention, log scale" : "attention, 0 to 1"],
        ["missed", "the full cache looked here"],
        Boolean(run.verdict?.place) && ["place", "the answer"],
        (outgrowsWindow(run) || !layers.allAttend) && ["blank", "in no cache"],
      ].filter((pair) => pair !== false);
      if (legend.dataset.keys !== `${keys}`)
        fill(
          legend,
          keys.map(([kind, words]) => key(kind, words)),
        ).dataset.keys = `${keys}`;
    },
  );
  return element;
}
