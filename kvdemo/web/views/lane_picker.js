// Choosing the lanes. Each strategy's controls are built from the options that it declares.

import { button, field, fileButton, fill, h, hint, numberInput, setChoices, typed } from "../lib/dom.js";
import { toPercent, toRatio } from "../lib/numbers.js";
import { newLane, takesAmount } from "../state/draft.js";

const MOST_LANES = 4;

/** The list of lanes, and their options. @param {Store} store @param {Api} api @param {Editing} editing */
export function lanePicker(store, api, editing) {
  const list = h("div", { class: "kv-row", id: "strategies" });
  const options = h("div", { class: "kv-lanes" });
  const { strategies } = store.settings;
  const groups = [...new Set(Object.values(strategies).map(({ group }) => group))];
  /** Typing in an option or a list must not rebuild the control that is typed in. */
  let typing = false;
  /** @type {Map<string, LaneSpec["options"]>} */
  const passedOptions = new Map();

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

  /** Arrow keys pass through strategies on the way to another, so the lane's amount and their options are kept.
   * @param {number} index @param {string} strategy */
  function choose(index, strategy) {
    const before = store.state.draft.lanes[index];
    passedOptions.set(`${index} ${before.strategy}`, before.options);
    type(index, { strategy, options: passedOptions.get(`${index} ${strategy}`) ?? {} });
    fill(options, store.state.draft.lanes.map(laneOptions));
  }

  /** @param {LaneSpec} lane @param {number} index */
  function choice(lane, index) {
    const id = `strategy-${index}`;
    /** @param {{target: HTMLSelectElement}} event */
    const onchange = ({ target }) => choose(index, target.value);
    /** @param {{name: string, title: string, summary?: string}} strategy */
    const option = ({ name, title, summary }) =>
      h("option", { value: name, title: summary, selected: name === lane.strategy }, title);
    const select = h(
      "select",
      { id, "aria-label": `Strategy of lane ${index + 1}`, onchange },
      groups.map((label) =>
        h(
          "optgroup",
          { label },
          Object.values(strategies)
            .filter(({ group }) => group === label)
            .map(option),
        ),
      ),
      !(lane.strategy in strategies) && option({ name: lane.strategy, title: lane.strategy }),
    );
    const remove = () => setLanes(store.state.draft.lanes.toSpliced(index, 1), "add-lane");
    return h(
      "span",
      { class: "kv-choice" },
      select,
      store.state.draft.lanes.length > 1 &&
        button("×", remove, { "aria-label": `Remove lane ${index + 1}`, id: `remove-${index}` }),
    );
  }

  /** @param {LaneSpec} lane @param {number} index */
  function amounts(lane, index) {
    const value = lane.pinned && lane.ratio !== null ? toPercent(lane.ratio) : "";
    const own = numberInput({
      id: `own-ratio-${index}`,
      value,
      min: 0,
      max: store.settings.maxPercent,
      step: "any",
      placeholder: "slider",
    });
    const budget = numberInput({ id: `budget-${index}`, value: lane.budget, min: 1 });
    const size = numberInput({
      id: `own-size-${index}`,
      value: lane.pinned && lane.size != null ? toPercent(lane.size) : "",
      min: 0,
      max: 100,
      step: "any",
    });
    for (const input of [own, size, budget]) {
      input.addEventListener("input", () => {
        for (const other of [own, size, budget]) if (other !== input) other.value = "";
        /** @param {HTMLInputElement} box */
        const share = (box) => (typed(box) === "" ? null : toRatio(+typed(box)));
        type(index, {
          pinned: typed(own) + typed(size) !== "",
          ratio: share(own),
          size: share(size),
          budget: typed(budget) === "" ? null : +typed(budget),
        });
      });
    }
    return [
      field("Own share removed, %", own),
      field(["Own size, %", h("small", {}, "of the full context's memory")], size),
      field(["Entries per head", h("small", {}, "in place of a share")], budget),
    ];
  }

  /** @param {LaneSpec} lane @param {number} index @param {StrategyOption} option */
  function control(lane, index, { name, type: kind, help, low, high, choices, default: usual }) {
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
        all.map((one) => [`${one}`, `${one ?? (name === "bits" ? "off" : "default")}`]),
        `${value}`,
      );
    } else if (kind === "bool") {
      input = h("input", { type: "checkbox", id, checked: value, onchange: ({ target }) => set(target.checked) });
    } else if (kind === "str") {
      input = h("input", { id, value, oninput: ({ target }) => set(target.value) });
    } else {
      /** @param {{target: HTMLInputElement}} event */
      const oninput = ({ target }) => set(typed(target) === "" ? null : +typed(target));
      input = numberInput({
        id,
        value,
        min: low,
        max: high,
        placeholder: usual,
        step: kind === "int" ? 1 : "any",
        oninput,
      });
    }
    return field([help || name, help && h("small", {}, `${name} in code`)], input);
  }

  /** @param {LaneSpec} lane @param {number} index */
  function laneOptions(lane, index) {
    const strategy = strategies[lane.strategy];
    const own = strategy?.options.map((option) => control(lane, index, option)) ?? [];
    const controls = [...(takesAmount(lane, store.settings) ? amounts(lane, index) : []), ...own];
    const legend = h("legend", {}, `Lane ${index + 1}: ${strategy?.title ?? lane.strategy}`);
    return h("fieldset", { class: "kv-lane" }, legend, controls.length ? controls : hint("No options."));
  }

  function add() {
    const { lanes } = store.state.draft;
    setLanes([...lanes, newLane(lanes[lanes.length - 1].strategy)], `strategy-${lanes.length}`);
  }

  store.watch(
    ({ draft }) => [draft.lanes],
    ({ draft: { lanes } }) => {
      if (typing) return;
      const label = h("span", { class: "kv-label" }, h("b", {}, "Lanes"), ", the caches to compare");
      fill(list, label, lanes.map(choice), lanes.length < MOST_LANES && button("Add a lane", add, { id: "add-lane" }));
      fill(options, lanes.map(laneOptions));
    },
  );
  return { list, options };
}
