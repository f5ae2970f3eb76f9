// Adding and removing lanes, and their options. Each strategy's controls are built from those that it declares.

import { MOST_LANES } from "../actions/editing.js";
import { button, field, fileButton, fill, h, numberInput, setChoices, typed } from "../lib/dom.js";
import { toNumber, toPercent, toRatio } from "../lib/numbers.js";
import { newLane, takesAmount } from "../state/draft.js";

/** @param {Store} store @param {Api} api @param {Editing} editing */
export function laneOptions(store, api, editing) {
  const element = h("div", { id: "lane-options" });
  const { strategies } = store.settings;
  /** Typing in an option must not rebuild the control that is typed in. */
  let typing = false;

  /** @param {LaneSpec[]} lanes @param {string} focus the id to focus once the controls are rebuilt */
  function setLanes(lanes, focus) {
    editing.edit({ lanes });
    document.getElementById(focus)?.focus();
  }

  /** @param {number} index @param {Partial<LaneSpec>} changes */
  function type(index, changes) {
    typing = true;
    editing.editLane(index, changes);
    typing = false;
  }

  /** @param {LaneSpec} lane @param {number} index */
  function amounts(lane, index) {
    const value = lane.pinned && lane.ratio !== null ? toPercent(lane.ratio) : "";
    const ratio = numberInput({ id: `own-ratio-${index}`, value, placeholder: "slider" });
    const budget = numberInput({ id: `budget-${index}`, value: lane.budget });
    const size = numberInput({
      id: `own-size-${index}`,
      value: lane.pinned && lane.size != null ? toPercent(lane.size) : "",
    });
    for (const input of [ratio, size, budget]) {
      input.addEventListener("input", () => {
        for (const other of [ratio, size, budget]) if (other !== input) other.value = "";
        /** @param {HTMLInputElement} box */
        const share = (box) => (typed(box) === "" ? null : toRatio(+typed(box)));
        type(index, {
          pinned: typed(ratio) + typed(size) !== "",
          ratio: share(ratio),
          size: share(size),
          budget: typed(budget) === "" ? null : toNumber(typed(budget)),
        });
      });
    }
    return [
      field("Own share removed, %", ratio),
      field(["Own size, %", h("small", {}, "in place of a share")], size),
      field(["Entries per head", h("small", {}, "in place of a share")], budget),
    ];
  }

  /** @param {LaneSpec} lane @param {number} index @param {StrategyOption} option */
  function control(lane, index, { name, type: kind, help, choices, default: usual }) {
    const id = `${name}-${index}`;
    const value = lane.options[name] ?? usual;
    /** @param {unknown} given */
    const optionsWith = (given) => {
      const { [name]: before, ...others } = store.state.draft.lanes[index].options;
      return { options: given === null || given === usual ? others : { ...others, [name]: given } };
    };
    /** @param {unknown} given */
    const set = (given) => type(index, optionsWith(given));
    let input;
    if (kind === "budgets") {
      /** @param {number[] | null} budgets */
      const use = (budgets) => {
        editing.editLane(index, optionsWith(budgets));
        document.getElementById(`${id}-button`)?.focus();
      };
      const load = store.guard("input", async (/** @type {File} */ file) =>
        use((await api.upload("budgets", file)).content),
      );
      input = value
        ? button(Array.isArray(value) ? `Drop the ${value.length} budgets` : "Drop the budget file", () => use(null), {
            id: `${id}-button`,
          })
        : fileButton("Load a file", id, null, load);
    } else if (choices) {
      const all = usual === null ? [null, ...choices] : choices;
      const select = h("select", { id, onchange: ({ target }) => set(all[target.selectedIndex]) });
      input = setChoices(
        select,
        all.map((one) => [`${one}`, `${one ?? "default"}`]),
        `${value}`,
      );
    } else if (kind === "bool") {
      input = h("input", { type: "checkbox", id, checked: value, onchange: ({ target }) => set(target.checked) });
    } else if (kind === "str") {
      input = h("input", { id, value, oninput: ({ target }) => set(target.value) });
    } else {
      /** @param {{target: HTMLInputElement}} event */
      const oninput = ({ target }) => set(typed(target) === "" ? null : toNumber(typed(target)));
      input = numberInput({ id, value, placeholder: usual, oninput });
    }
    return field([help || name, help && h("small", {}, `${name} in code`)], input);
  }

  /** @param {LaneSpec} lane @param {number} index */
  function box(lane, index) {
    const strategy = strategies[lane.strategy];
    const controls = strategy?.options.map((option) => control(lane, index, option)) ?? [];
    const remove = () => setLanes(store.state.draft.lanes.toSpliced(index, 1), "add-lane");
    const cross = button("Remove", remove, {
      "aria-label": `Remove lane ${index + 1}`,
      id: `remove-${index}`,
      class: "kv-link",
    });
    const legend = h(
      "legend",
      {},
      `Lane ${index + 1}: ${strategy?.title ?? lane.strategy} `,
      store.state.draft.lanes.length > 1 && cross,
    );
    return h("fieldset", {}, legend, takesAmount(lane, store.settings) && amounts(lane, index), controls);
  }

  function add() {
    const { lanes } = store.state.draft;
    setLanes([...lanes, newLane(lanes[lanes.length - 1].strategy)], `strategy-${lanes.length}`);
  }

  store.watch(
    ({ draft }) => [draft.lanes],
    ({ draft: { lanes } }) => {
      if (typing) return;
      fill(element, lanes.map(box), lanes.length < MOST_LANES && button("Add a lane", add, { id: "add-lane" }));
    },
  );
  return element;
}
