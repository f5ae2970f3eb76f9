// The Results tab: the strategies ranked, and under them the tables. Both are fetched when it is first opened.

import { rankingChart } from "../charts/ranking.js";
import { fill, h, hint } from "../lib/dom.js";
import { showBoard } from "../views/show_board.js";

/** @param {Store} store @param {Api} api @param {Actions} actions */
export function evidencePanel(store, api, actions) {
  const [ranked, tables] = [h("div", { class: "kv-results" }), h("div")];
  let asked = false;

  /** The slider goes to the size that it was ranked at, so the other lanes meet it at equal memory.
   * @param {import("../charts/ranking.js").RankedLane} lane */
  function compare({ strategy, slider_size }) {
    actions.editing.addLane(strategy);
    if (slider_size) actions.editing.edit({ bySize: true, percent: 100 - slider_size, wrongPercent: null });
    showBoard(store, strategy);
    if (!store.settings.metered) actions.comparing.generate();
  }

  async function load() {
    fill(ranked, hint("Drawing the chart…"));
    /** @type {import("../charts/ranking.js").Ranking} */
    const ranking = JSON.parse(await api.text("ranking.json"));
    fill(
      ranked,
      h("p", { id: "advice" }, ranking.advice),
      hint(
        "Drift is how far a strategy moves the model's predictions from those of the full cache, and a line marks its ",
        `95% interval. ${ranking.about} Click a strategy to try it on the Compare tab.`,
      ),
      rankingChart(ranking, compare),
    );
    tables.innerHTML = await api.text("evidence.html"); // the package's own, escaped by the server
  }

  store.watch(
    ({ tab }) => [tab],
    ({ tab }) => {
      if (tab !== "evidence" || asked) return;
      asked = true;
      fill(tables);
      load().catch(() => {
        asked = false;
        fill(tables, hint("The server did not answer. Open this tab again to retry."));
      });
    },
  );
  return [h("h2", {}, "Which strategy should I use?"), ranked, tables];
}
