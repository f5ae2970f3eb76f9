// Every lane's memory, its two maps and its picture in one figure, for saving.

import { h } from "../lib/dom.js";
import { bytes, sizeShare } from "../lib/format.js";
import { attentionOf } from "../runs/attention.js";
import { tellingWord } from "../runs/focus.js";
import { memoryOf, partNames, sizeInWords } from "../runs/memory.js";
import { attentionFigure, maskFigure, maskKinds, maskTitle } from "./maps.js";
import { overlaysOf } from "./picture.js";
import { axis, plain, theme } from "./plot.js";

const BOX = { width: 700, height: 400 };
const [COLUMN, MAPS, PICTURE, CAPTION] = [420, 540, 150, 30]; // pixels
const MARGIN = { l: 20, r: 20, t: 165, b: 50 };
const CORNER = { xref: "paper", yref: "paper", xanchor: "left", yanchor: "bottom" };
const COLOURS = {
  kept: "blue is kept",
  bits: "teal is kept in fewer bits (the paler, the fewer)",
  errors: "violet is an entry's error",
};

/** @param {Column[]} columns @param {Frame} frame @param {string} setting where the slider stands @returns {Figure} */
export function mapSheet(columns, frame, setting) {
  const { scope, logarithmic } = attentionOf(columns[0].lane, frame.view, frame.settings);
  const colours = [...new Set(columns.map((column) => COLOURS[maskKinds(column)[0]]))].join(", ");
  const key = `Above, ${colours} and grey removed.<br>Below, orange is attention in ${scope}${logarithmic ? ", on a log scale" : ""}.`;
  const pictures = columns[0].lane.run.prompt.picture ? PICTURE + 2 * CAPTION : 0;
  const title = `What each cache keeps, and where its answer looks${setting}`;
  /** @type {Record<string, any>} */
  const layout = {
    title: { text: title, subtitle: { text: key }, x: 0.02, y: 0.97, yanchor: "top" },
    width: 100 + COLUMN * columns.length,
    height: MARGIN.t + MAPS + MARGIN.b + pictures,
    margin: { ...MARGIN, b: MARGIN.b + pictures },
    annotations: [],
    shapes: [],
    images: [],
  };
  /** @type {object[]} */
  const data = [];
  const step = tellingWord(columns, frame.place)?.step ?? 0;
  for (const column of columns) {
    const domain = [(column.index + 0.2) / columns.length, (column.index + 0.98) / columns.length];
    const name = `<b>${plain(column.name)}</b> ${plain(column.lane.start.about)}`;
    label(layout, [name, ...memoryLines(column), maskTitle(column, frame)].join("<br>"), domain[0], 1);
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
    addPictures(layout, overlaysOf(column, step, frame), domain[0]);
  }
  return { data, layout };
}

/** @param {Record<string, any>} layout @param {string} text @param {number} x @param {number} y */
function label(layout, text, x, y) {
  layout.annotations.push({ text, x, y, showarrow: false, align: "left", ...CORNER });
}

/** @param {Column} column */
function memoryLines(column) {
  const [memory, names] = [memoryOf(column), partNames(column.lane.run.prompt.request)];
  const { text, rest, held, share } = memory;
  const total = held === null ? "" : `in all ${bytes(held)}${share ? `, ${sizeShare(share)} of the full cache` : ""}`;
  const parts = [`${names.text} ${sizeInWords(memory)}${text === null ? "" : `: ${bytes(text)}`}`];
  if (rest !== null && held !== null) parts.push(`${names.rest}: ${bytes(rest)}`);
  return [...parts, total].filter(Boolean);
}

/** Side by side under the maps. @param {Record<string, any>} layout @param {ReturnType<typeof overlaysOf>} overlays
 * @param {number} left */
function addPictures(layout, overlays, left) {
  const across = layout.width - MARGIN.l - MARGIN.r;
  const top = -(MARGIN.b + CAPTION) / MAPS;
  overlays.forEach(({ uri, canvas, caption, onGrid }, at) => {
    const x = left + (at * (PICTURE + 14)) / across;
    const scale = PICTURE / Math.max(canvas.width, canvas.height);
    const [width, height] = onGrid ? [canvas.width * scale, canvas.height * scale] : [PICTURE, PICTURE];
    const place = { ...CORNER, yanchor: "top", x, y: top, sizex: width / across, sizey: height / MAPS };
    // Of two images in the very same place, Plotly draws only the first.
    const over = onGrid ? { ...place, x: x + 1e-9 } : { ...place, y: top - (PICTURE + 4) / MAPS, sizey: 12 / MAPS };
    layout.images.push(
      { ...place, source: uri, sizing: onGrid ? "stretch" : "contain" },
      { ...over, source: sharp(canvas, onGrid), sizing: "stretch" },
    );
    label(layout, plain(caption).replace(/(.{14,}?) (?=.{6})/, "$1<br>"), x, top);
  });
}

/** Plotly would blur a pixel for each patch. @param {HTMLCanvasElement} canvas @param {boolean} onGrid */
function sharp(canvas, onGrid) {
  const large = h("canvas", { width: 2 * PICTURE, height: 2 * PICTURE });
  const pen = /** @type {CanvasRenderingContext2D} */ (large.getContext("2d"));
  Object.assign(pen, { imageSmoothingEnabled: false, fillStyle: theme().kept });
  if (!onGrid) pen.fillRect(0, 0, large.width, large.height);
  pen.drawImage(canvas, 0, 0, large.width, large.height);
  return large.toDataURL();
}
