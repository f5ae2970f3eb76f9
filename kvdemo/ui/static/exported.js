// An exported run: the board alone, drawn from the report inside the file.

import { Board } from "./board.js";
import { budgetsPanel } from "./budgets.js";
import { field, h, hint, percent } from "./dom.js";
import { fromReport } from "./saved.js";

document.body.classList.toggle("dark", matchMedia("(prefers-color-scheme: dark)").matches);
const { report, drawing } = JSON.parse(document.getElementById("saved").textContent);
const run = fromReport(report, drawing);
const element = h("div");
const board = new Board(element);
const budgets = budgetsPanel(board);

const moving = run.lanes.find((lane) => lane.preview);
const shown = h("output", {}, moving && percent(moving.ratio));
const slider = h("input", { type: "range", id: "ratio", min: 0, max: 99, value: Math.round(100 * moving?.ratio) || 0 });
slider.addEventListener("input", () => {
  shown.textContent = `${slider.value}%`;
  board.preview(+slider.value);
  budgets.draw();
});
document.body.append(
  h("header", { class: "kv-header" }, h("h1", {}, "kvdemo"), h("p", {}, `A saved run of ${report.request.model}`)),
  report.request.question ? hint(`Question: ${report.request.question}`) : "",
  moving ? field("Preview masks with this share removed", [slider, shown]) : "",
  element,
  run.lanes.some((lane) => lane.plot) ? budgets.element : "",
);
board.show(run);
budgets.draw();
