// The share removed or the size, as a slider and a box. Several tabs show one, and all are the draft's.

import { h, setChoices, typed } from "../lib/dom.js";
import { sliderWords } from "../lib/format.js";
import { least, toPercent } from "../lib/numbers.js";
import { debounce } from "../lib/timers.js";
import { partNames } from "../runs/memory.js";
import { readSlider, shownPercent } from "../state/draft.js";

const TYPING_PAUSE = 400; // milliseconds
const SNAP = 2; // a pointer that comes this many percent from an answered ratio lands on it

/** @param {Store} store @param {Comparing} comparing @param {string} id @param {import("../lib/dom.js").Child} [buttons] */
export function sliderView(store, comparing, id, buttons) {
  const limits = { min: 0, max: store.settings.maxPercent };
  const slider = h("input", { type: "range", id: `${id}-slider`, ...limits });
  const box = h("input", { type: "number", step: "any" });
  // It would drop a decimal comma unseen, and so read 1,5 as 15.
  box.addEventListener("beforeinput", (event) => {
    if (!event.data?.includes(",")) return;
    event.preventDefault();
    document.execCommand("insertText", false, event.data.replace(",", "."));
  });
  const mode = h("select", {
    id: `${id}-mode`,
    "aria-label": "What the slider sets",
    onchange: ({ target }) => {
      takeBoxSoon.cancel();
      if (store.state.status.run?.state === "error") store.say("run"); // it was about the other measure
      comparing.measureBy(target.value === "size");
    },
  });
  store.watch(
    ({ draft }) => Object.values(partNames(draft)),
    ({ draft }) => {
      const { text, rest } = partNames(draft);
      const subject = text[0].toUpperCase() + text.slice(1);
      setChoices(mode, [
        ["ratio", `${subject} removed`],
        ["size", `${subject} size`],
      ]);
      mode.title = `The slider compresses the ${text}. A lane also holds the ${rest}, as its card shows.`;
    },
  );
  const problem = h("p", { class: "kv-status", "data-state": "error", role: "alert" });
  const answered = () => store.state.comparison?.answered.map(toPercent) ?? [];
  let pointing = false;

  slider.addEventListener("pointerdown", () => (pointing = true));
  for (const name of ["pointerup", "pointercancel"]) {
    addEventListener(name, () => {
      if (pointing) setTimeout(() => comparing.release());
      pointing = false;
    });
  }
  slider.addEventListener("input", () => {
    const value = Math.round(+slider.value);
    const near = pointing ? answered().filter((percent) => Math.abs(percent - value) <= SNAP) : [];
    comparing.slide(least(near, (percent) => Math.abs(percent - value)) ?? value);
    show(store.state);
  });
  slider.addEventListener("change", () => comparing.release());
  slider.addEventListener("keydown", (event) => {
    const { percent } = store.state.draft;
    const next = {
      PageUp: answered().find((one) => one > percent),
      PageDown: answered().findLast((one) => one < percent),
    }[event.key];
    if (next === undefined) return;
    event.preventDefault();
    comparing.slide(next);
    comparing.release();
  });
  // On the way to 90 the box holds 9, so it counts only after a pause.
  const takeBox = () => {
    takeBoxSoon.cancel();
    if (problemWith(typed(box))) return;
    comparing.slide(shownPercent(+box.value, store.state.draft.bySize));
    comparing.release();
  };
  const takeBoxSoon = debounce(takeBox, TYPING_PAUSE);
  box.addEventListener("input", () => {
    takeBoxSoon();
    if (problemWith(typed(box))) store.update({ draft: { ...store.state.draft, wrongPercent: typed(box) } });
  });
  box.addEventListener("change", takeBox);

  /** @param {string} text */
  function problemWith(text) {
    try {
      readSlider(text, store.state.draft.bySize, store.settings);
      return "";
    } catch (error) {
      return /** @type {Error} */ (error).message;
    }
  }

  /** @param {State} state */
  function show({ draft: { percent, wrongPercent, bySize } }) {
    const shown = shownPercent(percent, bySize);
    mode.value = bySize ? "size" : "ratio";
    slider.ariaLabel = bySize ? "Size of the text's cache, from full to smallest" : "Share of the text's cache removed";
    box.ariaLabel = bySize ? "Size of the text's cache, in percent" : "Removed from the text's cache, in percent";
    [box.min, box.max] = (bySize ? [100 - limits.max, 100] : [0, limits.max]).map(String);
    slider.step = Number.isInteger(percent) ? "1" : "any";
    slider.value = `${percent}`;
    slider.style.setProperty("--filled", `${percent / limits.max}`);
    slider.ariaValueText = sliderWords(percent / 100, bySize);
    const agrees = wrongPercent === null ? typed(box) !== "" && +typed(box) === shown : typed(box) === wrongPercent;
    if (!agrees) box.value = `${wrongPercent ?? shown}`;
    box.ariaInvalid = `${wrongPercent !== null}`;
    problem.textContent = wrongPercent === null ? "" : problemWith(wrongPercent);
  }

  // An exported page cannot answer again, and on ZeroGPU a run that is under way has been paid for.
  store.watch(
    ({ status }) => [status.run?.state],
    ({ status }) =>
      (mode.disabled = !store.settings.models.length || (store.settings.metered && status.run?.state === "busy")),
  );
  store.watch(({ draft }) => [draft.percent, draft.wrongPercent, draft.bySize], show);
  return h(
    "div",
    { id, class: "kv-slider" },
    mode,
    slider,
    h("span", { class: "kv-slider-end" }, h("span", {}, box, " %"), buttons),
    problem,
  );
}
