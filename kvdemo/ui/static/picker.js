// Choosing the lanes. Each strategy's controls are built from the options that it declares.

import { button, field, fileButton, fill, fold, h, hint, numberInput, row, setChoices } from "./dom.js";
import { evicts } from "./run.js";

const MOST_LANES = 4;

export function picker(form, server, status) {
  const { strategies } = form;
  const chosen = h("div", { class: "kv-row", id: "strategies" });
  const options = h("div", { class: "kv-lanes" });
  const titles = Object.values(strategies).map(({ name, title }) => [name, title]);
  const edit = (change, focus) => {
    change();
    form.changed("lanes");
    document.getElementById(focus)?.focus();
  };

  function choice(lane, index) {
    const id = `strategy-${index}`;
    const onchange = ({ target }) => edit(() => (form.lanes[index] = form.newLane(target.value)), id);
    const remove = () => edit(() => form.lanes.splice(index, 1), "add-lane");
    return h(
      "span", { class: "kv-choice" },
      setChoices(h("select", { id, "aria-label": `Strategy of lane ${index + 1}`, onchange }), titles, lane.strategy),
      form.lanes.length > 1 && button("×", remove, { "aria-label": `Remove lane ${index + 1}`, id: `remove-${index}` }),
    );
  }

  function amounts(lane, index) {
    const own = numberInput(lane.pinned && lane.ratio !== null ? +(100 * lane.ratio).toFixed(4) : "", { id: `own-ratio-${index}`, min: 0, max: 99, placeholder: "slider" });
    const budget = numberInput(lane.budget ?? "", { id: `budget-${index}`, min: 1 });
    for (const [input, other] of [[own, budget], [budget, own]]) {
      input.addEventListener("input", () => {
        other.value = "";
        lane.pinned = own.value !== "";
        lane.budget = budget.value === "" ? null : +budget.value;
        lane.ratio = lane.budget === null ? (lane.pinned ? own.value : form.percent) / 100 : null;
        form.changed("options");
      });
    }
    return [field("Own ratio, % removed", own), field("Or entries per head", budget)];
  }

  function control(lane, index, { name, type, help, low, high, choices, default: usual }) {
    const id = `${name}-${index}`;
    const value = lane.options[name] ?? usual;
    const set = (given) => {
      if (given === null || given === usual) delete lane.options[name];
      else lane.options[name] = given;
      form.changed("options");
    };
    let input;
    if (type === "budgets") {
      const load = status.guard(async (file) => {
        const budgets = await server.upload("budgets", file);
        edit(() => set(budgets));
      });
      input = value ? button(`Drop the ${value.length} budgets`, () => edit(() => set(null))) : fileButton("Load a file", id, ".json,.jsonl,.txt", load);
    } else if (choices) {
      const all = usual === null ? [null, ...choices] : choices;
      input = h("select", { id, onchange: () => set(all[input.selectedIndex]) });
      setChoices(input, all.map((one) => [`${one}`, `${one ?? "off"}`]), value);
    } else if (type === "bool") {
      input = h("input", { type: "checkbox", id, checked: value, onchange: () => set(input.checked) });
    } else if (type === "str") {
      input = h("input", { id, value, oninput: () => set(input.value) });
    } else {
      input = numberInput(value, { id, min: low, max: high, step: type === "int" ? 1 : "any", oninput: () => set(input.value === "" ? null : +input.value) });
    }
    return field([name, help && h("small", {}, help)], input);
  }

  function settings(lane, index) {
    const strategy = strategies[lane.strategy];
    const controls = [...(evicts(lane, strategy) ? amounts(lane, index) : []), ...strategy.options.map((option) => control(lane, index, option))];
    return h("fieldset", { class: "kv-lane" }, h("legend", {}, strategy.title), controls.length ? controls : hint("No options."));
  }

  form.addEventListener("lanes", () => {
    const add = () => edit(() => form.lanes.push(form.newLane(form.lanes.at(-1).strategy)), `strategy-${form.lanes.length}`);
    fill(chosen, h("b", {}, "Strategies"), form.lanes.map(choice), form.lanes.length < MOST_LANES && button("Add a lane", add, { id: "add-lane" }));
    fill(options, form.lanes.map(settings));
  });
  return h("div", { class: "kv-picker" }, row(chosen), fold("lane-options", "Options, and a ratio per lane", options));
}
