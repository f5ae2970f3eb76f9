// Every lane's two maps in one figure, for saving.

import { attentionFigure, maskFigure, maskTitle } from "./maps.js";
import { attentionOf } from "../runs/attention.js";
import { axis, plain, theme } from "./plot.js";

const BOX = { width: 700, height: 400 };

/** @param {Column[]} columns @param {Frame} frame @param {string} setting where the slider stands @returns {Figure} */
export function mapSheet(columns, frame, setting) {
  const { scope, logarithmic } = attentionOf(columns[0].lane, frame.view, frame.settings);
  const key = `Above, blue is kept and grey removed. Below, orange is attention in ${scope}${logarithmic ? ", on a log scale" : ""}.`;
  /** @type {Record<string, any>} */
  const layout = {
    title: { text: `What each cache keeps, and where its answer looks${setting}`, subtitle: { text: key }, x: 0.02 },
    width: 100 + 420 * columns.length,
    height: 700,
    margin: { l: 20, r: 20, t: 110, b: 50 },
    annotations: [],
    shapes: [],
  };
  /** @type {object[]} */
  const data = [];
  for (const column of columns) {
    const domain = [(column.index + 0.2) / columns.length, (column.index + 0.98) / columns.length];
    const text = `<b>${plain(column.name)}</b> ${plain(column.lane.start.about)}<br>${maskTitle(column, frame)}`;
    const corner = { xref: "paper", yref: "paper", xanchor: "left", yanchor: "bottom", align: "left" };
    layout.annotations.push({ text, x: domain[0], y: 1, showarrow: false, ...corner });
    [maskFigure(column, frame, BOX), column.exact && attentionFigure(column, frame, BOX)].forEach((figure, lower) => {
      if (!figure) return;
      const id = data.length ? data.length + 1 : "";
      const { title } = axis(lower ? "position in the text" : "layer");
      const [xaxis, yaxis] = lower ? [{ title }, { domain: [0, 0.66] }] : [{}, { title, domain: [0.73, 1] }];
      layout[`xaxis${id}`] = { ...figure.layout.xaxis, domain, anchor: `y${id}`, ...xaxis };
      layout[`yaxis${id}`] = { ...figure.layout.yaxis, showticklabels: true, anchor: `x${id}`, ...yaxis };
      data.push({ ...figure.data[0], xaxis: `x${id}`, yaxis: `y${id}` });
      const x = frame.place && !lower && (frame.place.start + frame.place.stop - 1) / 2;
      const line = { color: theme().ink, width: 1, dash: "dot" };
      if (x)
        layout.shapes.push({ type: "line", x0: x, x1: x, xref: `x${id}`, y0: 0, y1: 1, yref: `y${id} domain`, line });
    });
  }
  return { data, layout };
}
