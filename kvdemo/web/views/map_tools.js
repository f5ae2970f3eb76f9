// Under the cards: the layer, head and zoom that all maps share, and what the run cost.

import { dragZooms } from "../charts/maps.js";
import { button, field, fill, h, hint, numberInput, row, setText } from "../lib/dom.js";
import { whole } from "../lib/format.js";
import { range } from "../lib/numbers.js";
import { comparisonOnShow, onShow, resultsAndInputs } from "../state/derived.js";

/** @param {Store} store */
export function mapTools(store) {
  const [layer, head] = ["layer", "head"].map((id) => h("select", { id, onchange: choose }));
  const ends = ["from", "to"].map((end) => numberInput({ id: `zoom-${end}`, min: 0, onchange: typeZoom }));
  const token = h("input", {
    type: "range",
    id: "token",
    min: 1,
    oninput: ({ target }) => store.look({ token: target.value - 1 }),
  });
  const tokenField = field("Answer's token", token);
  const showAll = button("Show all", () => store.look({ positions: null, steps: null }), { id: "zoom-reset" });
  const [advice, cost] = [hint(), h("p", { class: "kv-hint", id: "cost" })];
  const controls = row(
    field("Layer", layer),
    field("Head", head),
    field("Positions", ends[0]),
    field("to", ends[1]),
    showAll,
    tokenField,
  );
  const element = h("div", { class: "kv-tools" }, controls, advice, cost);

  /** A head that the chosen layer lacks gives way to all of them. */
  function choose() {
    const [chosenLayer, chosenHead] = [layer, head].map(({ value }) => (value === "" ? null : +value));
    const exists = onShow(store)?.run.prompt.layers.rowsOf(chosenLayer, chosenHead).length;
    store.look({ layer: chosenLayer, head: exists ? chosenHead : null });
  }

  function typeZoom() {
    const last = (onShow(store)?.run.end ?? 1) - 1;
    const [from, to] = ends.map((input) => Math.min(last, Math.max(0, Math.round(+input.value))));
    store.look({ positions: [from, Math.max(from, to) + 1] });
  }

  /** @param {HTMLSelectElement} select @param {boolean[]} usable by number @param {number | null} chosen */
  function offer(select, usable, chosen) {
    if (select.dataset.offered !== `${usable}`) {
      select.dataset.offered = `${usable}`;
      const numbers = usable.map((can, at) =>
        h("option", { value: at, disabled: !can }, `${at}`, !can && " (no attention)"),
      );
      fill(select, h("option", { value: "" }, "all"), numbers);
    }
    select.value = `${chosen ?? ""}`;
  }

  store.watch(
    (state) => [...resultsAndInputs(state), state.view],
    ({ view }) => {
      const [comparison, run] = [comparisonOnShow(store), onShow(store)?.run];
      element.hidden = !run;
      if (!comparison || !run) return;
      const { layers, layer_heads } = run.prompt;
      offer(layer, layer_heads.map(Boolean), view.layer);
      const heads = view.layer === null ? layers.mostHeads : layer_heads[view.layer];
      offer(
        head,
        range(heads).map(() => true),
        view.head,
      );
      const [first, stop] = view.positions ?? [0, comparison.extent(run).positions];
      [first, stop - 1].forEach((value, at) => document.activeElement === ends[at] || (ends[at].value = `${value}`));
      tokenField.hidden = !run.prompt.picture;
      token.max = `${run.steps}`;
      token.value = `${(view.token ?? (run.streaming ? run.steps - 1 : 0)) + 1}`;
      setText(advice, `${dragZooms() ? "Drag across a map" : "Type positions"} to zoom. ${attentionNote(run)}`);
      setText(cost, costOf(run));
    },
  );
  return element;
}

/** @param {Run} run */
function attentionNote({ lanes: [{ tokens }], id }) {
  if (tokens.length && !tokens[0].attention) return "This report holds no attention.";
  const limit = id
    ? "Single layers are held for recent runs, unless they are very long."
    : "A saved run holds it only as the mean of all layers.";
  return `Attention is the share of its look back that a new token gives to each earlier one. ${limit}`;
}

/** @param {Run} run */
function costOf({ context, results }) {
  const timing = results?.timing;
  const clock = Number.isFinite(timing?.first_token_s) && [
    ` First token after ${timing?.first_token_s.toFixed(2)} s${timing?.prefill_reused ? ", with no second reading of the context" : ""}`,
    Number.isFinite(timing?.step_ms) && `, then ${timing?.step_ms.toFixed(0)} ms a step for all lanes together`,
    timing?.shared_with && `, shared with up to ${timing.shared_with} other runs`,
    ` (${timing?.device}, ${timing?.dtype}, ${timing?.mode}).`,
  ];
  return [`${whole(context)} context tokens.`, clock].flat().filter(Boolean).join("");
}
