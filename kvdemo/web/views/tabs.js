// The page's tabs. A hidden panel stays in the page, with all that it shows.

import { button, h } from "../lib/dom.js";

/** @param {Store} store @param {{id: string, title: string, content: import("../lib/dom.js").Child}[]} tabs */
export function tabsView(store, tabs) {
  const panels = tabs.map(({ id, content }) =>
    h("section", { id, class: "kv-panel", role: "tabpanel", "aria-labelledby": `tab-${id}` }, content),
  );
  const buttons = tabs.map(({ id, title }) =>
    button(title, () => store.update({ tab: id }), { id: `tab-${id}`, role: "tab", "aria-controls": id }),
  );
  const chosen = () =>
    Math.max(
      0,
      tabs.findIndex(({ id }) => id === store.state.tab),
    );

  /** @param {KeyboardEvent} event */
  function onkeydown(event) {
    const next = { ArrowLeft: chosen() - 1, ArrowRight: (chosen() + 1) % tabs.length, Home: 0, End: -1 }[event.key];
    if (next === undefined) return;
    event.preventDefault();
    buttons.at(next)?.click();
    buttons.at(next)?.focus();
  }

  store.watch(
    (state) => [state.tab],
    () =>
      buttons.forEach((tab, index) => {
        tab.ariaSelected = `${index === chosen()}`;
        tab.tabIndex = index === chosen() ? 0 : -1;
        panels[index].hidden = index !== chosen();
      }),
  );
  return {
    list: h("nav", { class: "kv-tabs", role: "tablist", "aria-label": "Sections", onkeydown }, buttons),
    panels,
  };
}
