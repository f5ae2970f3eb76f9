// Saving and passing on: reports, links, a self-contained page, figures and code.

import { recount } from "../actions/counting.js";
import { mapSheet } from "../charts/map_sheet.js";
import { namedPlots, saveFigure } from "../charts/plot.js";
import { stripsFigure } from "../charts/strips_figure.js";
import { button, download, field, fileButton, h, row, setChoices } from "../lib/dom.js";
import { sliderWords, listed } from "../lib/format.js";
import { followUpJudgements, saveFollowUps } from "../runs/questions.js";
import { knownJudgements, toReport } from "../runs/reports.js";
import { comparisonOnShow, onShow, sliderRatio, staleInputs } from "../state/derived.js";
import { toRequest } from "../state/draft.js";
import { makeLink } from "../state/link.js";
import { laneChoice } from "../views/lane_choice.js";
import { statusLine } from "../views/status.js";

const [STRIPS, MAPS] = ["Where each strategy holds", "Masks and attention"];

/** @param {Store} store @param {Api} api @param {import("../actions/opening.js").Opening} opening @param {import("../views/board.js").Board} board */
export function sharePanel(store, api, opening, board) {
  const output = h("textarea", {
    id: "share-text",
    class: "kv-code",
    readonly: true,
    hidden: true,
    "aria-label": "Text to copy",
    spellcheck: "false",
  });
  const choice = laneChoice(store, () => output.hidden || store.guard("share", code)());
  const figures = h("select", { id: "figure", onfocus: listFigures });

  /** The finished run with all lanes that is nearest to the slider. */
  function finished() {
    const { comparison } = store.state;
    const run = comparison?.nearest(sliderRatio(store), (one) => one.whole && one.results);
    if (!comparison || !run) throw new Error("There is no finished run yet. Press Generate first.");
    const at = run.ratio === null ? "" : ` with ${sliderWords(run.ratio, run.bySize)}`;
    store.say("share", `This is the run${at}${staleInputs(store).length ? ", from before your last changes" : ""}.`);
    return { comparison, run };
  }

  /** That run's report, with the follow-up questions and their counts. */
  async function wholeReport() {
    await recount(store, api);
    const { comparison, run } = finished();
    const { followUps } = store.state.draft;
    const report = toReport(comparison, run);
    report.view = { ...report.view, ...saveFollowUps(comparison, followUps) };
    return { comparison, run, followUps, report };
  }

  /** The run on show, slider moves included, if it is what the form says. Otherwise the form. */
  function currentRequest() {
    const shown = onShow(store);
    const dropped = shown?.run.scripted && shown.run.changes.size > 0 && !store.state.draft.ratio_changes.length;
    const current = shown?.exact && shown.run.whole && shown.run.results && !dropped && !staleInputs(store).length;
    return current
      ? { request: shown.run.replay, timing: shown.run.results?.timing, what: "the run on show" }
      : { request: toRequest(store.state.draft, store.settings), timing: null, what: "the form's request" };
  }

  /** @param {string} text @param {number} rows @param {string} message */
  async function offer(text, rows, message) {
    Object.assign(output, { value: text, rows, hidden: false });
    const copied = await navigator.clipboard?.writeText(text).then(
      () => true,
      () => false,
    );
    store.say("share", `${message}${copied ? " It is on the clipboard." : ""}`);
  }
  // A link, code or a note about other inputs must not stay up.
  store.watch(
    ({ draft, shownFollowUp }) => [draft, shownFollowUp],
    () => {
      if (store.state.status.share?.text) store.say("share");
      output.hidden = true;
    },
  );

  async function saveReport() {
    download("kvdemo-report.json", JSON.stringify((await wholeReport()).report), "application/json");
  }

  async function exportPage() {
    const { comparison, run, followUps, report } = await wholeReport();
    const settings = { ...store.settings, models: [], examples: [] };
    const saved = {
      report,
      judgements: knownJudgements(comparison, run),
      followUpJudgements: followUpJudgements(comparison, followUps),
      settings,
    };
    const template = await (await fetch(new URL("../export.html", import.meta.url))).text();
    const text = JSON.stringify(saved).replaceAll("<", "\\u003c");
    download(
      "kvdemo-run.html",
      template.replace('id="saved">', (opening) => opening + text),
      "text/html",
    );
  }

  async function link() {
    const { request, what } = currentRequest();
    await api.call("check", { request });
    const { url, omitted } = await makeLink(request, store.settings.home);
    await offer(
      url,
      2,
      omitted.length
        ? `A link has no room for ${listed(omitted)}, so this one holds the rest. Send the report for all of it.`
        : `The link restores ${what}.${store.state.draft.followUps.length ? " It holds one question; a report holds them all." : ""}`,
    );
  }

  async function code() {
    const [{ request, timing, what }, { lane }] = [currentRequest(), choice];
    const { code, differences } = await api.call("code", { request, lane, timing });
    const subject = lane === null ? what : `lane ${lane + 1} of ${what}`;
    await offer(
      code,
      18,
      differences.length ? `This follows ${subject}. ${differences.join(" ")}` : `This reproduces ${subject}.`,
    );
  }

  /** @param {"png" | "svg"} format */
  const image = (format) => () => {
    const plot = namedPlots()
      .find(({ name }) => name === figures.value)
      ?.figure(720);
    if (plot) return saveFigure(plot, figures.value, format);
    const { comparison } = finished();
    store.say("share");
    const figure =
      figures.value === MAPS
        ? mapSheet(onShow(store)?.columns ?? [], board.frame)
        : stripsFigure(comparisonOnShow(store) ?? comparison, store.settings);
    return saveFigure(figure, figures.value, format);
  };

  function listFigures() {
    const names = [STRIPS, MAPS, ...namedPlots().map(({ name }) => name ?? "")];
    setChoices(
      figures,
      names.map((name) => [name, name]),
    );
  }
  listFigures();

  const open = store.guard("share", async (/** @type {File} */ file) => {
    await opening.file(file);
    store.say("share");
    document.getElementById("verdict")?.scrollIntoView({ block: "nearest" });
  });
  /** @param {string} text @param {string} id @param {() => unknown} act */
  const action = (text, id, act) => button(text, store.guard("share", act), { id });
  return h(
    "section",
    { id: "share", class: "kv-box", "aria-label": "Save, open and share" },
    row(
      action("Use this in code", "make-code", code),
      field("for", choice.element),
      action("Copy a link", "make-link", link),
      action("Download the report", "save-report", saveReport),
      action("Export as HTML", "save-html", exportPage),
      fileButton("Open a report or request", "open-report", ".json", open),
    ),
    row(
      field("Save a figure", figures),
      action("PNG", "save-png", image("png")),
      action("SVG", "save-svg", image("svg")),
    ),
    statusLine(store, "share"),
    output,
  );
}
