// Saving and passing on: reports, links, a self-contained page, figures and code.

import { Status, button, download, field, fileButton, fold, h, row, setChoices } from "./dom.js";
import { makeLink } from "./link.js";
import { namedPlots, saveFigure } from "./plot.js";
import { toReport } from "./saved.js";

const MAPS = "Masks and attention";

/** `open(saved, name)` shows a report or a request. */
export function sharePanel(form, server, board, open) {
  const status = new Status("share-status");
  const output = h("textarea", { id: "share-text", readonly: true, hidden: true, "aria-label": "Text to copy", spellcheck: "false" });
  const figures = h("select", { id: "figure" });

  function finished() {
    if (!board.run?.report) throw new Error("There is no finished run yet. Press Generate first.");
    status.say();
    return board.run;
  }

  async function offer(text, rows, message) {
    Object.assign(output, { value: text, rows, hidden: false });
    const copied = await navigator.clipboard?.writeText(text).then(() => true, () => false);
    status.say(`${message}${copied ? " It is on the clipboard." : ""}`);
  }

  async function load(file) {
    // Too large to send: only a report is ever that long, and only its request needs the server's check.
    const large = file.size > server.maxFileBytes && /"request"\s*:/.test(await file.slice(0, 120).text());
    const saved = large ? JSON.parse(await file.text()) : await server.upload("saved", file);
    if (large) saved.request = await server.call("check", { request: saved.request });
    open(saved, file.name);
    status.say(`Opened ${file.name}.`);
  }

  async function exportPage() {
    const run = finished();
    const template = await (await fetch(new URL("export.html", import.meta.url))).text();
    const saved = JSON.stringify({ report: toReport(run), drawing: run.drawing }).replaceAll("<", "\\u003c");
    download("kvdemo-run.html", template.replace('id="saved">', (opening) => opening + saved), "text/html");
  }

  async function link() {
    const { request } = form;
    await server.call("check", { request });
    const { url, whole } = await makeLink(request);
    await offer(url, 2, whole ? "The link restores the prompt and the settings." : "The prompt is too long for a link, so this one holds only the settings. Send the report for the rest.");
  }

  async function code() {
    const request = board.run?.report?.request ?? form.request;
    await offer(await server.call("code", { request }), 14, `This reproduces the ${board.run?.report ? "run on show" : "request"}.`);
  }

  const image = (format) => () => {
    const plot = namedPlots().find(({ name }) => name === figures.value);
    return saveFigure(plot ? plot.figure(720) : finished() && board.sheet(), figures.value, format);
  };
  const listFigures = () => setChoices(figures, [MAPS, ...namedPlots().map(({ name }) => name)].map((name) => [name, name]));
  figures.addEventListener("focus", listFigures);

  const action = (text, id, act) => button(text, status.guard(act), { id });
  return fold(
    "share", "Save, open and share",
    row(
      action("Download the report", "save-report", () => download("kvdemo-report.json", JSON.stringify(toReport(finished())), "application/json")),
      fileButton("Open a report or request", "open-report", ".json", status.guard(load)),
      action("Export as HTML", "save-html", exportPage), action("Copy a link", "make-link", link), action("Use this in code", "make-code", code),
    ),
    row(field("Figure", listFigures()), action("PNG", "save-png", image("png")), action("SVG", "save-svg", image("svg"))),
    status.element, output,
  );
}
