// The strips under the slider as a figure that stands on its own, for saving.

import { sizeShare } from "../lib/format.js";
import { range } from "../lib/numbers.js";
import { marksOf, stripsOf, wordsFor } from "../runs/strip_cells.js";
import { shownPercent } from "../state/draft.js";
import { axis, plain, theme } from "./plot.js";

const COLOURS = { kept: "#0b7a55", lost: "#c2206f", unsure: "#7b8494" }; // styles/base.css has the same

/** @param {Comparison} comparison @param {Settings} settings @returns {Figure} */
export function stripsFigure(comparison, settings) {
  const strips = stripsOf(comparison, settings.maxPercent);
  if (!strips.length) throw new Error("No lane follows the slider, so there are no strips to save.");
  for (const { name, size, percent, outcome, verdict } of marksOf(comparison)) {
    const cell = { ratio: 1 - size, from: percent - 1.5, to: percent + 1.5, outcome, verdict, drift: null };
    strips.push({ name, cells: [cell], summary: `fixed at size ${sizeShare(size)}` });
  }
  const { bySize } = comparison.inputs;
  const tickvals = range(11).map((tenth) => 10 * tenth);
  const data = Object.entries(COLOURS).map(([outcome, color]) => {
    const cells = strips.flatMap((strip, row) =>
      strip.cells.filter((cell) => cell.outcome === outcome).map((cell) => ({ ...cell, row })),
    );
    const { mark, words } = wordsFor(/** @type {Outcome} */ (outcome), cells[0]?.verdict);
    return {
      type: "bar",
      orientation: "h",
      name: words,
      y: cells.map((cell) => cell.row),
      base: cells.map((cell) => cell.from),
      x: cells.map((cell) => cell.to - cell.from),
      width: 0.7,
      text: cells.map(() => mark),
      textangle: 0,
      textposition: "inside",
      constraintext: "none",
      insidetextanchor: "middle",
      textfont: { color: "#fff" },
      marker: { color, line: { color: theme().paper, width: 1 } },
    };
  });
  const { model, question, context_ids } = { ...comparison.prompt.request, context_ids: comparison.prompt.context_ids };
  const asked = question.length > 70 ? `${question.slice(0, 69)}…` : question;
  const subtitle = [model.split("/").at(-1), `${context_ids.length} tokens`, asked && `“${asked}”`]
    .filter(Boolean)
    .join(" · ");
  const names = { tickvals: strips.map((_, row) => row), ticktext: strips.map((strip) => plain(strip.name)) };
  const layout = {
    title: { text: "Where each strategy holds, and where it breaks", subtitle: { text: plain(subtitle) }, x: 0.02 },
    width: 980,
    height: 190 + 44 * strips.length,
    margin: { l: 20, r: 250, t: 76, b: 100 },
    barmode: "overlay",
    showlegend: true,
    legend: { orientation: "h", yref: "container", y: 0.03 },
    xaxis: axis(bySize ? "size of the text" : "removed from the text", {
      range: [0, 100],
      tickvals,
      ticktext: tickvals.map((percent) => `${shownPercent(percent, bySize)}%`),
    }),
    yaxis: axis("", { ...names, range: [strips.length - 0.5, -0.5], automargin: true, showgrid: false }),
    annotations: strips.map((strip, y) => ({
      text: strip.summary,
      x: 1.01,
      xref: "paper",
      xanchor: "left",
      y,
      showarrow: false,
    })),
  };
  return { data, layout };
}
