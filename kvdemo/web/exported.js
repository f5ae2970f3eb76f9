// An exported run: the verdict, the slider and the lanes, drawn from the report inside the file.

import { Comparing } from "./actions/comparing.js";
import { fill, h } from "./lib/dom.js";
import { budgetColumns, budgetsPanel } from "./panels/budgets.js";
import { Comparison } from "./runs/comparison.js";
import { restoreFollowUps, verdictsAt } from "./runs/questions.js";
import { packedRuns, toMessages } from "./runs/reports.js";
import { fromRequest } from "./state/draft.js";
import { Store } from "./state/store.js";
import { Board } from "./views/board.js";
import { questionTable } from "./views/question_table.js";
import { sliderView } from "./views/slider.js";
import { stripsView } from "./views/strips.js";
import { verdictView } from "./views/verdict.js";

document.body.classList.toggle("dark", matchMedia("(prefers-color-scheme: dark)").matches);

/** @type {{report: import("./runs/reports.js").Report, judgements: Judgement[], followUpJudgements: Judgement[][], settings: Settings}} */
const { report, judgements, followUpJudgements, settings } = JSON.parse(
  document.getElementById("saved")?.textContent ?? "",
);
const draft = fromRequest(report.request, settings);
const comparison = new Comparison(draft, "this file");
for (const message of toMessages(report, packedRuns(report), judgements)) comparison.receive(message, "saved");
const followUps = restoreFollowUps(comparison, report, followUpJudgements);
for (const { ratio, tally } of report.view?.tallies ?? []) {
  if (tally) comparison.tallies.set(ratio, { verdicts: verdictsAt(comparison, followUps, ratio), tally });
}

const store = new Store(settings, { draft: { ...draft, followUps }, comparison });
const comparing = new Comparing(store, null);
const questions = h(
  "section",
  { id: "follow-up", class: "kv-box", hidden: !followUps.length },
  questionTable(store, null),
);
const board = new Board(store, null, questions);
const { model, question } = report.request;
const page = h("div", { class: "kv-compare" });
document.body.append(
  fill(
    page,
    h("header", { class: "kv-header" }, h("h1", {}, "kvdemo"), h("p", {}, model, question && `, asked “${question}”`)),
    verdictView(store, (place, column) => board.showPlace(place, column)),
    comparison.current?.ratio !== null && h("div", { class: "kv-controls" }, sliderView(store, comparing, "ratio")),
    stripsView(store, comparing),
    board.element,
    budgetColumns(store).length > 0 && budgetsPanel(store),
  ),
);
