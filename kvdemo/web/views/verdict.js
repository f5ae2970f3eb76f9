// What happened, in the server's sentence or two, and what that sentence is about.

import { fetchesOnRelease } from "../actions/comparing.js";
import { button, fill, h, setText } from "../lib/dom.js";
import { exactPercent, listed, outOfDate } from "../lib/format.js";
import { onShow, resultsAndInputs, sliderRatio, staleInputs } from "../state/derived.js";

/** @param {Store} store @param {(place: Place, column: number) => void} showPlace */
export function verdictView(store, showPlace) {
  const caption = h("p", { class: "kv-caption" });
  const sentence = h("p", { class: "kv-sentence", role: "status" });
  const asked = h("p", { class: "kv-hint kv-narrow-only kv-asked" }); // a phone has the form further down
  const element = h("div", { id: "verdict", class: "kv-verdict" }, asked, caption, sentence);
  /** @type {Verdict | string | undefined} */
  let written;

  store.watch(
    (state) => [...resultsAndInputs(state), state.status.run?.state],
    () => {
      const shown = onShow(store);
      const stale = outOfDate(staleInputs(store));
      element.dataset.state = stale ? "stale" : stateOf(shown);
      fill(
        caption,
        stale
          ? [h("b", {}, stale), store.state.status.run?.state !== "busy" && " Press Generate."]
          : shown && about(store, shown),
      );
      setText(asked, shown?.run.request.question.slice(0, 200) ?? "");
      const content = shown?.run.verdict ?? waiting(shown?.run);
      if (content === written) return;
      written = content;
      fill(
        sentence,
        typeof content === "string" ? content : linked(content, /** @type {Run} */ (shown?.run), showPlace),
      );
    },
  );
  return element;
}

/** @param {ReturnType<typeof onShow>} shown */
function stateOf(shown) {
  if (shown && !shown.exact) return "preview";
  return shown?.run.verdict ? "real" : "empty";
}

/** @param {Run | undefined} run */
function waiting(run) {
  if (!run) return "Press Generate to see which caches keep the answer, and how small they can get.";
  return run.streaming
    ? "The lanes are writing their answers…"
    : "This run did not reach its end, so there is no verdict.";
}

/** @param {Store} store @param {NonNullable<ReturnType<typeof onShow>>} shown */
function about(store, { run, columns, exact }) {
  const { comparison, status } = store.state;
  const source = {
    live: "",
    earlier: "An earlier run of this example, made once by this server. ",
    saved: comparison?.file ? `A saved run, from ${comparison.file}. ` : "",
  }[run.origin];
  const before = status.run?.state === "error" && !run.interrupted ? "From before the error. " : "";
  const ratio = exactPercent(sliderRatio(store));
  if (run.streaming || run.ratio === null) return source + before;
  if (exact) return `${source}${before}With ${ratio} removed${run.request.ratio_changes.length ? " by the end" : ""}:`;
  const behind = columns.filter((column) => !column.exact);
  const partly = behind.length < columns.filter(({ lane }) => lane.start.movable).length;
  const who = partly ? `For ${listed(behind.map((column) => column.name))}, the` : "The";
  const from = listed([...new Set(behind.map(({ lane }) => exactPercent(lane.ratio ?? 0)))]);
  return [h("b", {}, `Preview of ${ratio}. `), `${who} answers are still those from ${from}. `, nextStep(store)];
}

/** @param {Store} store */
function nextStep(store) {
  if (!store.settings.models.length) return ""; // an exported page, which has no model
  if (fetchesOnRelease(store)) return "Let go of the slider, or press Generate, for the real ones.";
  return `Press Generate for the real ones${store.settings.metered ? ", which uses GPU quota" : ""}.`;
}

/** The verdict's words, with a link to the answer's place in the context.
 * @param {Verdict} verdict @param {Run} run @param {(place: Place, column: number) => void} showPlace */
function linked({ text, place, lanes, best }, run, showPlace) {
  if (!place) return text;
  const lost = lanes.findIndex((lane) => lane.outcome === "lost");
  /** @param {string} words */
  const link = (words) => {
    const go = () => showPlace(place, run.columns[lost >= 0 ? lost : (best ?? 0)]);
    return button(words, go, { class: "kv-link", id: "show-place", title: "Show this place in the text and the maps" });
  };
  const quote = `“${place.text}”`;
  const at = text.indexOf(quote);
  return at < 0
    ? [`${text} `, link("Show where the answer is")]
    : [text.slice(0, at), link(quote), text.slice(at + quote.length)];
}
