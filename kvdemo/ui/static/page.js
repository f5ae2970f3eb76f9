// Puts the page together, inside the slots that kvdemo/ui/page.py lays out.

import { Board } from "./board.js";
import { budgetsPanel } from "./budgets.js";
import { splitRows, unpack } from "./bytes.js";
import { Comparison } from "./comparison.js";
import { alonePanel, calculatorPanel } from "./costs.js";
import { Status, fill, fold, h, sleep } from "./dom.js";
import { Form } from "./form.js";
import { inputs } from "./inputs.js";
import { readLink } from "./link.js";
import { picker } from "./picker.js";
import { endOrphanedTimer } from "./quiet.js";
import { fromReport } from "./saved.js";
import { Server } from "./server.js";
import { sharePanel } from "./share.js";
import { sweepPanel } from "./sweep.js";
import { thinkingPanel } from "./thinking.js";

const ANSWERS_IN_SIGHT = 320; // pixels of the board, or Generate scrolls to it
const plotly = new Promise((onload, onerror) => document.head.append(h("script", { src: new URL("plotly.min.js", import.meta.url), onload, onerror })));

async function slot(name) {
  while (!document.getElementById(`kv-${name}`)) await sleep(20);
  return document.getElementById(`kv-${name}`);
}

/** `submit` queues a task, `push` makes Gradio fetch the form's values, and `read` makes it send its own. */
export async function mount({ server: gradio, settings, submit, push, read }) {
  const slots = await Promise.all(["inputs", "board", "more"].map(slot));
  await plotly;
  endOrphanedTimer();
  const server = new Server(gradio, submit, settings.maxFileBytes);
  const form = new Form(settings, push);
  const board = new Board(slots[1], async (run, layer, head, have) => {
    const slice = run.number ? await server.tell("attention", run.number, { layer, head, have }) : null;
    return slice && { heads: slice.heads, rows: slice.rows.map((rows) => splitRows(unpack(rows), run.end)) };
  });
  const comparison = new Comparison(form, server, board, settings.metered);
  const generate = board.status.guard(() => comparison.generate());
  const showBoard = () => slots[1].scrollIntoView({ block: "start" });

  function open({ request, ...report }, name) {
    const run = report.lanes && readReport({ request, ...report }, settings, name);
    const warning = form.load(request);
    comparison.show(run);
    board.status.say(`${run ? `This is the saved run from ${name}; no model ran.` : `Loaded the request from ${name}.`} ${warning}`, "done");
    showBoard();
  }

  function adopt(lane) {
    form.adopt(lane);
    if (!settings.metered) generate();
    else comparison.show(), board.status.say("The point is loaded. Press Generate to run it.");
    showBoard();
  }

  let example = null;
  function chooseExample(title) {
    const previous = example;
    example = settings.examples.find((one) => one.title === title) ?? null;
    if (!example) return;
    const model = example.model ?? (previous?.model ? settings.models[0] : form.values.model);
    form.load({ ...example.request, model }, title);
    comparison.show();
    board.status.say(example.note);
  }

  const uploads = new Status("input-status");
  fill(slots[0], inputs(form, server, uploads), picker(form, server, uploads), uploads.element);
  const [budgets, thinking, calculator] = [budgetsPanel(board), thinkingPanel(form, server, board), calculatorPanel(settings, server, board)];
  const evidence = h("div");
  evidence.innerHTML = settings.evidence; // the package's own, escaped by the server
  fill(
    slots[2], sweepPanel(form, server, adopt), fold("evidence", "Evidence: every strategy on retrieval tasks", evidence),
    budgets.element, thinking.element, alonePanel(form, server), calculator.element, sharePanel(form, server, board, open),
  );
  for (const name of ["run", "masks"]) comparison.addEventListener(name, () => (budgets.draw(), calculator.draw()));
  comparison.addEventListener("run", thinking.follow);
  followSlider(comparison);

  // Gradio's form shows the first example already, and the visitor may have begun to edit it.
  [example] = settings.examples;
  form.take(example.request);
  board.status.say(example.note);
  const noted = new Promise((done) => form.addEventListener("prompt", done, { once: true }));
  const bridge = {
    note: (names, values) => form.note(names, values),
    values: (names) => form.outgoing(names),
    example: chooseExample,
    generate(names, values) {
      form.note(names, values);
      if (slots[1].getBoundingClientRect().top > innerHeight - ANSWERS_IN_SIGHT) showBoard();
      return generate();
    },
    stop: () => server.stop(),
  };
  window.kvdemo = bridge;
  read();
  await noted;
  form.slide(form.values.ratio);
  const followLink = board.status.guard(() => openLink(form, server, comparison, board.status));
  addEventListener("hashchange", followLink);
  await followLink();
  slots[1].dataset.ready = "";
}

function readReport(report, settings, name) {
  try {
    return fromReport(report, settings.drawing);
  } catch (error) {
    throw new Error(`${name} is damaged: its plots cannot be read (${error.message}).`);
  }
}

async function openLink(form, server, comparison, status) {
  const link = await readLink();
  if (!link) return;
  const request = await server.call("check", { request: link.whole ? link.request : { ...link.request, context: " " } });
  const warning = form.load(link.whole ? request : { ...request, context: "" });
  comparison.show();
  status.say(`${link.whole ? "Restored from a link." : "This link holds only the settings: its prompt was too long. Add a context."} ${warning}`);
}

/** Straight from the DOM: Gradio's own events would add a frame or two to every repaint. */
function followSlider(comparison) {
  const valid = ({ target }) => target.closest?.("#ratio") && target.value !== "" && target.checkValidity();
  addEventListener("input", (event) => valid(event) && comparison.slide(+event.target.value));
  addEventListener("change", (event) => valid(event) && comparison.release());
}
