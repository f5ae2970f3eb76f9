// Puts the page together, inside the element that kvdemo/server/http/blocks.py gives it.

import { Asking } from "./actions/asking.js";
import { Comparing } from "./actions/comparing.js";
import { keepCounting } from "./actions/counting.js";
import { Editing, exampleDraft } from "./actions/editing.js";
import { Opening } from "./actions/opening.js";
import { Studying } from "./actions/studying.js";
import { Api } from "./api/client.js";
import { fill, h } from "./lib/dom.js";
import { endOrphanedTimer } from "./lib/gradio_timer.js";
import { budgetsPanel } from "./panels/budgets.js";
import { calculatorPanel } from "./panels/calculator.js";
import { comparePanel } from "./panels/compare.js";
import { evidencePanel } from "./panels/evidence.js";
import { sweepPanel } from "./panels/sweep.js";
import { thinkingPanel } from "./panels/thinking.js";
import { persist, restore } from "./state/storage.js";
import { Store } from "./state/store.js";
import { sliderView } from "./views/slider.js";
import { tabsView } from "./views/tabs.js";

const INTRODUCTION =
  "A model keeps every token (word piece) that it has read in its KV cache. How much can go before the answer does?";

const plotly = new Promise((onload, onerror) => {
  document.head.append(h("script", { src: new URL("plotly.min.js", import.meta.url).href, onload, onerror }));
});

/** @param {HTMLElement} element @param {Settings} settings @param {import("./api/client.js").Gradio} gradio */
export async function mount(element, settings, gradio) {
  await plotly;
  endOrphanedTimer();
  const store = new Store(settings, { draft: exampleDraft(0, settings), ...restore() });
  const api = new Api(gradio, settings.maxFileBytes);
  const [editing, comparing, studying] = [new Editing(store), new Comparing(store, api), new Studying(store, api)];
  const opening = new Opening(store, api, editing, comparing);
  const asking = new Asking(store, api, comparing);
  keepCounting(store, api);
  persist(store);

  const budgets = [
    h("h2", {}, "PrefixKV's budgets"),
    sliderView(store, comparing, "budgets-ratio"),
    budgetsPanel(store),
  ];
  const tabs = tabsView(store, [
    {
      id: "compare",
      title: "Compare",
      content: comparePanel(store, api, { editing, comparing, asking, studying, opening }),
    },
    { id: "sweep", title: "Sweep", content: sweepPanel(store, studying, editing, comparing) },
    { id: "calculator", title: "Calculator", content: calculatorPanel(store, api, comparing) },
    { id: "budgets", title: "PrefixKV", content: budgets },
    { id: "thinking", title: "Deep-Thinking", content: thinkingPanel(store, api, studying) },
    { id: "evidence", title: "Evidence", content: evidencePanel(store) },
  ]);
  fill(
    element,
    h("header", { class: "kv-header" }, h("h1", {}, "kvdemo"), h("p", {}, INTRODUCTION), tabs.list),
    tabs.panels,
  );

  addEventListener(
    "hashchange",
    store.guard("run", () => opening.link()),
  );
  const linked = await opening.link().catch((/** @type {Error} */ error) => error);
  if (linked !== true) comparing.showExample();
  if (linked instanceof Error) store.say("input", linked.message, "error");
  // The calculator's slider fetches nothing, so the comparison catches up afterwards.
  store.watch(
    ({ tab }) => [tab === "calculator"],
    () => comparing.release(),
  );
  element.dataset.ready = "";
}
