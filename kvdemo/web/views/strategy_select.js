// A card's heading, which is also the choice of its strategy.

import { h } from "../lib/dom.js";

/** @param {Store} store @param {number} index @param {(index: number, strategy: string) => void} choose */
export function strategySelect(store, index, choose) {
  const groups = Map.groupBy(Object.values(store.settings.strategies), ({ group }) => group);
  const foreign = h("option", { hidden: true }); // a report's plug-in that this server lacks
  const select = h(
    "select",
    {
      id: `strategy-${index}`,
      "aria-label": `Strategy of lane ${index + 1}`,
      onchange: ({ target }) => choose(index, target.value),
    },
    [...groups].map(([label, strategies]) =>
      h(
        "optgroup",
        { label },
        strategies.map(({ name, title, summary }) => h("option", { value: name, title: summary }, title)),
      ),
    ),
    foreign,
  );
  store.watch(
    ({ draft }) => [draft.lanes[index]?.strategy],
    ({ draft }) => {
      const name = draft.lanes[index]?.strategy ?? "";
      foreign.value = foreign.textContent = name in store.settings.strategies ? "" : name;
      select.value = name;
    },
  );
  return select;
}
