// An exported run: the verdict, the slider and the lanes, drawn from the messages inside the file.

import { Comparing } from "./actions/comparing.js";
import { h } from "./lib/dom.js";
import { budgetColumns, budgetsPanel } from "./panels/budgets.js";
import { coverage, fromPage } from "./runs/pages.js";
import { fromForm } from "./state/draft.js";
import { Store } from "./state/store.js";
import { Board } from "./views/board.js";
import { costNote } from "./views/cost.js";
import { questionTable } from "./views/question_table.js";
import { sliderView } from "./views/slider.js";
import { stripsView } from "./views/strips.js";
import { verdictView } from "./views/verdict.js";

const ABOUT =
  "This is a saved run, and no model runs here. A language model keeps all that it has read in its KV cache. Each card " +
  "below shows one way to store that cache: what it kept, where the model then looked, and what the model answered.";

document.body.classList.toggle("dark", matchMedia("(prefers-color-scheme: dark)").matches);

/** @type {Page & {settings: Settings}} */
const { settings, ...page } = JSON.parse(document.getElementById("saved")?.textContent ?? "");
const { comparison, draft } = fromPage(page, "this file", fromForm);
const store = new Store(settings, { draft, comparison });
const comparing = new Comparing(store, null);
const board = new Board(store, null, (index) => h("h2", {}, comparison.prompt.names[index]));
const asked = h("p", {}, draft.model, draft.question && `, asked “${draft.question}”`);
document.body.append(
  h(
    "div",
    { class: "kv-compare" },
    h("header", { class: "kv-header" }, h("h1", {}, "kvdemo"), asked),
    h("p", { id: "about" }, ABOUT, " ", coverage(comparison)),
    verdictView(store, (place) => board.showPlace(place)),
    comparison.current?.ratio !== null && h("div", { class: "kv-controls" }, sliderView(store, comparing, "ratio")),
    stripsView(store, comparing),
    board.element,
    draft.followUps.length > 0 && h("section", { id: "follow-up", class: "kv-box" }, questionTable(store, null)),
    costNote(store),
    budgetColumns(store).length > 0 && budgetsPanel(store),
  ),
);
