// Saving and passing on: reports, links, a self-contained page and figures.

import { recount } from "../actions/counting.js";
import { mapSheet } from "../charts/map_sheet.js";
import { namedPlots, saveFigure } from "../charts/plot.js";
import { stripsFigure } from "../charts/strips_figure.js";
import { button, download, fileButton, h, row, setChoices } from "../lib/dom.js";
import { listed, sliderWords } from "../lib/format.js";
import { toPage } from "../runs/pages.js";
import { comparisonOnShow, onShow, requestOnShow, sliderRatio, staleInputs } from "../state/derived.js";
import { makeLink } from "../state/link.js";
import { copyBox } from "../views/copy_box.js";
import { menu } from "../views/menu.js";
import { statusLine } from "../views/status.js";

const [MAPS, STRIPS] = ["Masks and attention", "Where each strategy holds"];

/** @param {Store} store @param {Api} api @param {Actions["opening"]} opening @param {import("../views/board.js").Board} board */
export function shareMenu(store, api, opening, board) {
  const output = copyBox(store, "share", 2);
  const figures = h("select", { id: "figure", "aria-label": "Figure", onfocus: listFigures });

  /** The finished run with all lanes that is nearest to the slider. */
  function finished() {
    const { comparison } = store.state;
    const run = comparison?.nearest(sliderRatio(store), (one) => one.whole && one.finished);
    if (!comparison || !run) throw new Error("There is no finished run yet. Press Generate first.");
    const at = run.ratio === null ? "" : ` with ${sliderWords(run.ratio, run.start.bySize)}`;
    store.say("share", `This is the run${at}${staleInputs(store).length ? ", from before your last changes" : ""}.`);
    return { comparison, run };
  }

  /** That run, with those at other ratios, the follow-up questions and their counts. */
  async function page() {
    await recount(store, api);
    const { comparison, run } = finished();
    return toPage(comparison, run, store.state.draft.followUps);
  }

  async function saveReport() {
    download("kvdemo-report.json", await api.saveReport(await page()), "application/json");
  }

  async function exportPage() {
    const saved = { ...(await page()), settings: { ...store.settings, models: [], examples: [] } };
    const text = JSON.stringify(saved).replaceAll("<", "\\u003c");
    const template = await api.text("export.html");
    download(
      "kvdemo-run.html",
      template.replace('id="saved">', (start) => start + text),
      "text/html",
    );
  }

  async function link() {
    const { request, what } = requestOnShow(store);
    await api.call("check", { request });
    const { url, omitted } = await makeLink(request, store.settings.home);
    const message = omitted.length
      ? `A link has no room for ${listed(omitted)}, so this one holds the rest. Send the report for all of it.`
      : `The link restores ${what}.${store.state.draft.followUps.length ? " It holds one question; a report holds them all." : ""}`;
    await output.offer(url, message);
  }

  /** @param {"png" | "svg"} format */
  const image = (format) => () => {
    const plot = namedPlots()
      .find(({ name }) => name === figures.value)
      ?.figure({ width: 720, height: 0 });
    if (plot) return saveFigure(plot, figures.value, format);
    const { comparison, run } = finished();
    const setting = run.ratio === null ? "" : `, with ${sliderWords(sliderRatio(store), run.start.bySize)}`;
    store.say("share");
    const figure =
      figures.value === MAPS
        ? mapSheet(onShow(store)?.columns ?? [], board.frame, setting)
        : stripsFigure(comparisonOnShow(store) ?? comparison, store.settings);
    return saveFigure(figure, figures.value, format);
  };

  function listFigures() {
    const names = [MAPS, STRIPS, ...namedPlots().map(({ name }) => name ?? "")];
    setChoices(
      figures,
      names.map((name) => [name, name]),
    );
  }
  listFigures();

  const open = store.guard("share", async (/** @type {File} */ file) => {
    await opening.file(file);
    store.say("share");
    element.open = false;
  });
  /** @param {string} text @param {string} id @param {() => unknown} act */
  const action = (text, id, act) => button(text, store.guard("share", act), { id });
  const element = menu(
    "share",
    "Share",
    action("Copy a link", "make-link", link),
    action("Download the report", "save-report", saveReport),
    action("Export as HTML", "save-html", exportPage),
    row(figures, action("PNG", "save-png", image("png")), action("SVG", "save-svg", image("svg"))),
    fileButton("Open a report or request", "open-report", ".json", open),
    statusLine(store, "share"),
    output.element,
  );
  return element;
}
