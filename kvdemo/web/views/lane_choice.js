// The choice of what "Use this cache" is for: one lane, or the whole comparison.

import { h, setChoices } from "../lib/dom.js";
import { least, mean } from "../lib/numbers.js";
import { countOnShow, onShow, resultsAndInputs, staleInputs } from "../state/derived.js";

const ALL = "all";

/** Until the visitor chooses, it follows the verdict's best lane, or else the one that drifts least.
 * @param {Store} store @param {() => void} changed */
export function laneChoice(store, changed) {
  /** @type {string | null} */
  let chosen = null;
  const element = h("select", {
    id: "code-lane",
    onchange: () => {
      chosen = element.value;
      changed();
    },
  });

  function best() {
    const run = onShow(store)?.run;
    const [count, judged] = [countOnShow(store)?.tally, run?.verdict?.best];
    const winner = count ? count.best : judged != null ? run?.start.columns[judged] : null;
    const compressed = store.state.draft.lanes.findIndex((lane) => lane.strategy !== "full");
    const measured = onShow(store)?.columns.filter(
      ({ lane }) => lane.result?.kl && lane.start.spec.strategy !== "full",
    );
    const closest = least(measured ?? [], ({ lane }) => mean(lane.result?.kl ?? []))?.index;
    return (staleInputs(store).length ? null : (winner ?? closest)) ?? Math.max(0, compressed);
  }

  let offered = "";
  store.watch(resultsAndInputs, ({ draft }) => {
    const titles = draft.lanes.map(({ strategy }) => store.settings.strategies[strategy]?.title ?? strategy);
    if (offered !== (offered = `${titles}`)) {
      /** @type {[number, string][]} */
      const lanes = titles.map((title, at) => [at, `lane ${at + 1}, ${title}`]);
      setChoices(element, [...lanes, [ALL, "all lanes, with kvdemo.run"]]);
      if (chosen !== ALL) chosen = null;
    }
    element.value = chosen ?? `${best()}`;
  });
  return {
    element,
    /** Null for all. */
    get lane() {
      return element.value === ALL ? null : +element.value;
    },
  };
}
