// Every strategy's mask on one text, with its idea. PrefixKV and Deep-Thinking have studies of their own.

import { MOST_ERROR } from "../charts/maps.js";
import { Plot, ramp, theme } from "../charts/plot.js";
import { splitRows } from "../lib/bytes.js";
import { button, fold, h, hint, setText } from "../lib/dom.js";
import { percent, whole } from "../lib/format.js";
import { showBoard } from "../views/show_board.js";
import { budgetControls, budgetsPanel } from "./budgets.js";
import { thinkingPanel } from "./thinking.js";

/** benchmarks/methods.py makes them.
 * @typedef {{model: string, tokens: number, ratio: number, columns: number, maps: Record<string, {error: boolean, cells: string}>}} Masks */

/** @param {Store} store @param {Api} api @param {Actions} actions */
export function methodsPanel(store, api, { editing, comparing, studying }) {
  /** @type {Masks | null} */
  let masks = null;
  /** @type {Plot[]} */
  const plots = [];
  const about = hint();
  /** @type {Record<string, HTMLElement>} */
  const studies = {
    prefixkv: fold("budgets", "PrefixKV's budgets", budgetControls(store, editing, comparing), budgetsPanel(store)),
    deep_thinking: fold("deep-thinking", "Deep-Thinking, step by step", thinkingPanel(store, api, studying)),
  };

  /** @param {Strategy} strategy */
  function tile({ name, title, summary, paper }) {
    const plot = new Plot((box) => (masks?.maps[name] ? figure(masks.maps[name], masks.columns, box) : null), {
      attributes: { "aria-label": `What ${title} keeps` },
    });
    plots.push(plot);
    function compare() {
      editing.addLane(name);
      showBoard(store, name);
      if (!store.settings.metered) comparing.generate();
    }
    const link = paper.startsWith("https://") && h("a", { href: paper, target: "_blank", rel: "noreferrer" }, "Paper");
    const actions = [button("Compare", compare, { "aria-label": `Compare ${title}` }), link];
    return h(
      "article",
      { id: `method-${name}` },
      h("h3", {}, title),
      plot.element,
      hint(summary),
      h("footer", {}, actions),
    );
  }

  async function load() {
    masks = await api.text("methods.json").then(JSON.parse, () => null);
    if (!masks) return setText(about, "The server did not answer. Open this tab again to retry.");
    setText(
      about,
      `What each keeps of the first example's ${whole(masks.tokens)} tokens in ${masks.model}, with ${percent(masks.ratio)} removed. ` +
        "Layers run down, and the text runs across. Blue is kept and grey removed. Violet is the error of a method that removes nothing.",
    );
    for (const plot of plots) plot.draw();
  }
  store.watch(
    ({ tab }) => [tab],
    ({ tab }) => tab === "methods" && !masks && load(),
  );

  const groups = Map.groupBy(Object.values(store.settings.strategies), ({ group }) => group);
  const sections = [...groups].map(([idea, strategies]) =>
    h(
      "section",
      {},
      h("h2", {}, idea),
      h("div", { class: "kv-methods" }, strategies.map(tile)),
      strategies.map(({ name }) => studies[name]),
    ),
  );
  return [about, h("div", { class: "kv-ideas" }, sections)];
}

/** @param {Masks["maps"][string]} map @param {number} columns @param {Box} box @returns {Figure} */
function figure({ error, cells }, columns, { height }) {
  const { errors, pruned, kept } = theme();
  const scale = error
    ? { colorscale: ramp(errors), zmax: 255 * MOST_ERROR }
    : { colorscale: ramp([pruned, kept]), zmax: 255 };
  const data = [
    {
      type: "heatmap",
      z: splitRows(Uint8Array.fromBase64(cells), columns),
      zmin: 0,
      showscale: false,
      hoverinfo: "skip",
      ...scale,
    },
  ];
  const axes = { xaxis: { visible: false }, yaxis: { visible: false, autorange: "reversed" } };
  return { data, layout: { height, margin: { l: 0, r: 0, t: 0, b: 0 }, dragmode: false, ...axes } };
}
