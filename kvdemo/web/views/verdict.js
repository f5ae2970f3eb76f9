// What happened, in the server's one sentence, and under it whatever qualifies that.

import { fetchesOnRelease } from "../actions/comparing.js";
import { button, fill, h } from "../lib/dom.js";
import { listed, outOfDate, sliderPercent } from "../lib/format.js";
import { onShow, questionOnShow, resultsAndInputs, sliderRatio, staleInputs } from "../state/derived.js";
import { answerKeyView } from "./answer_key.js";
import { largerModelOffer } from "./larger_model.js";
import { statusLine } from "./status.js";

/** @param {Store} store @param {(place: Place) => void} showPlace
 * @param {Pick<Actions, "editing" | "comparing">} [actions] none in an exported page */
export function verdictView(store, showPlace, actions) {
  const sentence = h("p", { class: "kv-sentence", role: "status" });
  const caption = h("p", { class: "kv-caption" });
  const asked = h("p", { class: "kv-narrow-only kv-asked" }); // a phone has the form further down
  const notes = h("div", {}, answerKeyView(store), caption, actions && largerModelOffer(store, actions));
  const under = h("div", { class: "kv-under-verdict" }, notes, statusLine(store, "run", "status", true));
  const element = h("div", { id: "verdict", class: "kv-verdict" }, asked, sentence, under);
  /** @type {unknown} */
  let written;
  // Having once needed two lines it keeps them, so that the slider stays under the pointer as the words change.
  let width = 0;
  new ResizeObserver(([{ contentRect }]) => {
    sentence.style.minHeight = contentRect.width === width ? `${contentRect.height}px` : "";
    width = contentRect.width;
  }).observe(sentence);

  store.watch(
    (state) => [...resultsAndInputs(state), state.status.run?.state, state.dragging, state.receiving],
    ({ receiving, status }) => {
      const shown = onShow(store);
      const stale = outOfDate(staleInputs(store));
      element.dataset.state = stale
        ? "stale"
        : shown && !shown.exact
          ? "preview"
          : shown?.run.verdict
            ? "real"
            : "empty";
      const idle = status.run?.state !== "busy";
      fill(caption, stale ? [h("b", {}, stale), idle && " Press Generate."] : shown && about(store, shown));
      fill(asked, shown?.run.prompt.request.question.slice(0, 200));
      const content = shown?.run.verdict ?? waiting(shown?.run, receiving);
      if (content === written) return;
      written = content;
      fill(sentence, typeof content === "string" ? content : linked(content, showPlace));
    },
  );
  return element;
}

/** @param {Run | undefined} run @param {boolean} receiving */
function waiting(run, receiving) {
  if (!run) return receiving ? "Compressing the text…" : "Press Generate to see which caches keep the answer.";
  return run.streaming ? "The lanes are writing…" : "This run did not reach its end, so there is no verdict.";
}

/** @param {Store} store @param {NonNullable<ReturnType<typeof onShow>>} shown */
function about(store, { run, columns, exact }) {
  const { comparison, status, draft } = store.state;
  const notes = [
    status.run?.state === "error" && !run.interrupted && "From before the error.",
    draft.followUps.length > 0 && `Question ${questionOnShow(store) + 1} of ${draft.followUps.length + 1}.`,
    exact && run.verdict?.note,
    exact && run.finished?.precision,
    run.origin === "recorded" && `A recording of ${run.prompt.request.model.split("/").at(-1)}.`,
    run.origin === "saved" && comparison?.file && `Saved in ${comparison.file}.`,
  ]
    .filter(Boolean)
    .join(" ");
  if (exact || run.streaming) return notes;
  const { bySize } = run.start;
  const behind = columns.filter((column) => !column.exact);
  const partly = behind.length < columns.filter(({ lane }) => lane.start.movable).length;
  const who = partly ? `For ${listed(behind.map((column) => column.name))}, the` : "The";
  const from = listed([...new Set(behind.map(({ lane }) => sliderPercent(lane.ratio ?? 0, bySize)))]);
  const preview = `Preview of ${sliderPercent(sliderRatio(store), bySize)}.`;
  return [h("b", {}, preview), ` ${who} answers are still those from ${from}. ${nextStep(store)} ${notes}`];
}

/** @param {Store} store */
function nextStep(store) {
  if (!store.settings.models.length || store.settings.static) return ""; // an export or the site, with no model
  if (fetchesOnRelease(store)) return store.state.dragging ? "Let go for the real ones." : "";
  return `Press Generate for the real ones${store.settings.metered ? ", which uses GPU quota" : ""}.`;
}

/** The sentence, with a link to the answer's place in the context. @param {Verdict} verdict @param {(place: Place) => void} showPlace */
function linked({ headline, place }, showPlace) {
  const quote = `“${place?.text}”`;
  const at = headline.indexOf(quote);
  if (!place || at < 0) return headline;
  const link = button(quote, () => showPlace(place), {
    class: "kv-link",
    id: "show-place",
    title: "Zoom the maps to this place",
  });
  return [headline.slice(0, at), link, headline.slice(at + quote.length)];
}
