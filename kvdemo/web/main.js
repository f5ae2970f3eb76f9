// Puts the page together, inside the element that kvdemo/server/http/blocks.py or site.js gives it.

import { Asking } from "./actions/asking.js";
import { Comparing } from "./actions/comparing.js";
import { keepCounting } from "./actions/counting.js";
import { Editing, exampleDraft } from "./actions/editing.js";
import { keepJudging } from "./actions/judging.js";
import { Opening } from "./actions/opening.js";
import { Studying } from "./actions/studying.js";
import { Api } from "./api/client.js";
import { fill, h } from "./lib/dom.js";
import { endOrphanedTimer } from "./lib/gradio_timer.js";
import { calculatorPanel } from "./panels/calculator.js";
import { codeMenu } from "./panels/code.js";
import { comparePanel } from "./panels/compare.js";
import { evidencePanel } from "./panels/evidence.js";
import { methodsPanel } from "./panels/methods.js";
import { shareMenu } from "./panels/share.js";
import { persist, restore } from "./state/storage.js";
import { Store } from "./state/store.js";
import { Tour } from "./tour/tour.js";
import { tabsView } from "./views/tabs.js";

const INTRODUCTION = "A model keeps all that it has read in its KV cache. How much of that can go?";

const plotly = new Promise((onload, onerror) => {
  if ("Plotly" in window) return onload(null); // the static site has loaded it
  document.head.append(h("script", { src: new URL("plotly.min.js", import.meta.url).href, onload, onerror }));
});

/** @param {HTMLElement} element @param {Settings} settings @param {import("./api/client.js").Source} source */
export async function mount(element, settings, source) {
  if (!Uint8Array.fromBase64) {
    return element.replaceChildren("This page needs a newer browser: Chrome 140, Firefox 133, Safari 18.2 or later.");
  }
  await plotly;
  endOrphanedTimer();
  const store = new Store(settings, { draft: exampleDraft(0, settings), ...restore() });
  const api = new Api(source, settings.maxFileBytes);
  const [editing, comparing, studying] = [new Editing(store), new Comparing(store, api), new Studying(store, api)];
  const opening = new Opening(store, api, editing, comparing);
  const asking = new Asking(store, api, comparing);
  keepJudging(store, api);
  keepCounting(store, api);
  persist(store);

  const actions = { editing, comparing, asking, studying, opening };
  const compare = comparePanel(store, api, actions);
  const tabs = tabsView(store, [
    { id: "compare", title: "Compare", content: compare.element },
    { id: "methods", title: "Methods", content: methodsPanel(store, api, actions) },
    { id: "evidence", title: "Results", content: evidencePanel(store, api, actions) },
    ...(settings.static
      ? []
      : [{ id: "calculator", title: "Calculator", content: calculatorPanel(store, api, comparing) }]),
  ]);
  const tour = new Tour(store, actions);
  const menus = h("div", { class: "kv-menus" }, codeMenu(store, api), shareMenu(store, api, opening, compare.board));
  const header = [h("h1", {}, "kvdemo"), tabs.list, h("p", {}, INTRODUCTION), tour.offer, menus];
  fill(element, h("header", { class: "kv-header" }, header), tabs.panels, tour.element);

  addEventListener(
    "hashchange",
    store.guard("link", () => opening.link()),
  );
  const linked = await opening.link(true).catch((/** @type {Error} */ error) => error);
  if (linked !== true) await comparing.showExample();
  if (linked instanceof Error) store.say("link", linked.message, "error");
  // The calculator's slider fetches nothing, so the comparison catches up afterwards.
  store.watch(
    ({ tab }) => [tab === "calculator"],
    () => comparing.release(),
  );
  element.dataset.ready = "";
}
