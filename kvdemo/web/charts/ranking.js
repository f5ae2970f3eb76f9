// The strategies ranked by drift, in groups that hold equal memory. Choosing one calls back with it.

import { button, fill, h } from "../lib/dom.js";
import { percent } from "../lib/format.js";
import { Plot, axis, plain, theme } from "./plot.js";

/** @typedef {{strategy: string, setting: string, held_share: number, correct: number, drift: number,
 *   drift_low: number, drift_high: number, slider_size: number | null}} RankedLane */
/** server/page/evidence.py makes it.
 * @typedef {{advice: string, about: string, cases: number, groups: {title: string, lanes: RankedLane[]}[]}} Ranking */

const ROW = matchMedia("(pointer: coarse)").matches ? 26 : 17; // pixels
const MARGIN = { l: 150, r: 8, t: 44, b: 4 };
const NARROW = 520; // a chart with less width has room only for the drift beside each bar

/** @param {number} drift */
const driftText = (drift) => drift.toPrecision(2);

/** @param {Ranking} ranking @param {(lane: RankedLane) => void} choose */
export function rankingChart({ groups, cases }, choose) {
  /** A group's title takes a row of its own. */
  const rows = groups.flatMap(({ title, lanes }) => [title, ...lanes]);
  const lanes = groups.flatMap((group) => group.lanes);
  const places = lanes.map((lane) => rows.indexOf(lane));
  /** @param {RankedLane} lane */
  const details = (lane) => `${percent(lane.held_share)} of the memory, ${lane.correct} of ${cases} right`;

  /** @param {Box} box @returns {Figure} */
  function figure({ width }) {
    const { kept, holds, ink } = theme();
    const drifts = lanes.map((lane) => lane.drift);
    const [low, high] = [
      Math.log10(Math.min(...drifts) / 2),
      Math.log10(Math.max(...lanes.map((one) => one.drift_high))),
    ];
    const room = (width < NARROW ? 50 : 240) / (width - MARGIN.l - MARGIN.r); // for the longest bar's text
    const bars = {
      type: "bar",
      orientation: "h",
      x: drifts,
      y: places,
      width: 0.7,
      marker: { color: lanes.map((lane) => (groups.slice(0, -1).some((one) => one.lanes[0] === lane) ? holds : kept)) },
      error_x: {
        array: lanes.map((lane) => lane.drift_high - lane.drift),
        arrayminus: lanes.map((lane) => lane.drift - lane.drift_low),
        color: ink,
        thickness: 1,
        width: 0,
      },
      hoverinfo: "none",
    };
    const figures = {
      mode: "text",
      x: lanes.map((lane) => lane.drift_high),
      y: places,
      text: lanes.map((lane) => `\u00a0<b>${driftText(lane.drift)}</b>${width < NARROW ? "" : ` · ${details(lane)}`}`),
      textposition: "middle right",
      hoverinfo: "skip",
    };
    const layout = {
      height: ROW * rows.length + MARGIN.t + MARGIN.b,
      margin: { ...MARGIN, autoexpand: false },
      xaxis: axis("Drift (log scale; less is better)", {
        type: "log",
        side: "top",
        range: [low, low + (high - low) / (1 - room)],
        tickvals: [0.001, 0.01, 0.1, 1],
      }),
      yaxis: {
        range: [rows.length - 0.5, -0.5],
        tickvals: rows.map((_, at) => at),
        ticktext: rows.map((row) => (typeof row === "string" ? `<b>${plain(row)}</b>` : plain(row.setting))),
        ticklabelstandoff: 4,
        showgrid: false,
        zeroline: false,
      },
      hovermode: "y",
      hoverdistance: 1,
      dragmode: false,
      showlegend: false,
    };
    return { data: [bars, figures], layout };
  }

  const plot = new Plot(figure, {
    name: "Strategies ranked at equal memory",
    attributes: { id: "ranking" },
    events: { plotly_click: ({ points }) => choose(lanes[points[0].pointIndex]) },
  });
  const names = lanes.map((lane, at) =>
    button("", () => choose(lane), {
      style: `top: ${MARGIN.t + ROW * places[at]}px; height: ${ROW}px; width: ${MARGIN.l}px`,
      title: `Compare ${lane.setting}: drift ${driftText(lane.drift)}, ${details(lane)}`,
    }),
  );
  return fill(h("div", { class: "kv-ranking" }), plot.element, names);
}
