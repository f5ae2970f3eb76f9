// Every lane's two maps in one figure, with a legend, for saving.

import { sizeShare } from "../lib/format.js";
import { outgrowsWindow } from "../runs/windows.js";
import { amountOf } from "../runs/wording.js";
import { MASK_KEYS, attentionFigure, maskFigure, weightOf } from "./maps.js";
import { plain, theme } from "./plot.js";

const CELLS_ACROSS = 760;

/** @param {Column[]} columns @param {import("./maps.js").Frame} frame @returns {Figure} */
export function mapSheet(columns, frame) {
  /** @type {Record<string, any>} */
  const layout = {
    title: { text: "What each cache keeps (above), and where its answer looks (below)", font: { size: 14 } },
    width: 240 + 400 * columns.length,
    height: 560,
    margin: { l: 50, r: 90, t: 70, b: 80 },
    annotations: [],
    legend: { orientation: "h", y: -0.13 },
  };
  const codes = [1, 128, 255];
  const ticktext = codes.map((code) => weightOf(code, frame.settings).toExponential(0));
  const colorbar = { title: { text: "attention" }, len: 0.5, y: 0.24, thickness: 10, tickvals: codes, ticktext };
  /** @type {object[]} */
  const data = [];
  for (const column of columns) {
    const domain = [(column.index + 0.06) / columns.length, (column.index + 0.96) / columns.length];
    const size = column.size !== null && `context ${sizeShare(column.size)}`;
    const text = plain([column.name, amountOf(column, frame.settings), size].filter(Boolean).join(" · "));
    layout.annotations.push({
      text,
      x: domain[0],
      y: 1,
      xref: "paper",
      yref: "paper",
      xanchor: "left",
      yanchor: "bottom",
      showarrow: false,
    });
    [maskFigure(column, frame, CELLS_ACROSS), column.exact && attentionFigure(column, frame, CELLS_ACROSS)].forEach(
      (figure, lower) => {
        if (!figure) return;
        const id = data.length ? data.length + 1 : "";
        const vertical = {
          domain: lower ? [0, 0.44] : [0.58, 1],
          anchor: `x${id}`,
          ...(column.index && { title: {} }),
        };
        layout[`xaxis${id}`] = { ...figure.layout.xaxis, domain, anchor: `y${id}` };
        layout[`yaxis${id}`] = { ...figure.layout.yaxis, ...vertical };
        data.push({
          ...figure.data[0],
          xaxis: `x${id}`,
          yaxis: `y${id}`,
          showscale: Boolean(lower) && !column.index,
          colorbar,
        });
      },
    );
  }
  const sliding = columns.some(({ lane }) => outgrowsWindow(lane.run));
  const hybrid = columns.some(({ lane }) => !lane.run.prompt.layers.allAttend);
  const occurs = { kept: true, pruned: true, later: true, packed: true, outside: sliding, unattended: hybrid };
  const keys = MASK_KEYS.filter(([key]) => occurs[key]).map(([key, name]) => ({
    x: [null],
    y: [null],
    name,
    mode: "markers",
    marker: { color: theme()[key], symbol: "square", size: 12 },
  }));
  return { data: [...data, ...keys], layout };
}
