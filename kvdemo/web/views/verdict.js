// What happened, in the server's sentence or two, and what that sentence is about.

import { fetchesOnRelease } from "../actions/comparing.js";
import { button, fill, h, setText } from "../lib/dom.js";
import { listed, outOfDate, sliderPercent, sliderWords } from "../lib/format.js";
import { countOnShow, onShow, questionOnShow, resultsAndInputs, sliderRatio, staleInputs } from "../state/derived.js";

/** @param {Store} store @param {(place: Place, column: number) => void} showPlace */
export function verdictView(store, showPlace) {
  const caption = h("p", { class: "kv-caption" });
  const sentence = h("p", { class: "kv-sentence", role: "status" });
  const asked = h("p", { class: "kv-hint kv-narrow-only kv-asked" }); // a phone has the form further down
  const latest = h("p", { class: "kv-latest" }); // under a count, the verdict on the question on show
  const element = h("div", { id: "verdict", class: "kv-verdict" }, asked, caption, sentence, latest);
  /** @type {unknown[]} */
  let written = [];

  store.watch(
    (state) => [...resultsAndInputs(state), state.status.run?.state],
    () => {
      const [shown, count] = [onShow(store), countOnShow(store)];
      const stale = outOfDate(staleInputs(store));
      element.dataset.state = stale ? "stale" : count ? "real" : stateOf(shown);
      fill(
        caption,
        stale
          ? [h("b", {}, stale), store.state.status.run?.state !== "busy" && " Press Generate."]
          : shown && (count ? aboutCount(store, count.ratio) : about(store, shown)),
      );
      setText(asked, count ? "" : (shown?.run.request.question.slice(0, 200) ?? ""));
      const headline = count && (count.tally?.text ?? "Counting…");
      const number = questionOnShow(store) + 1;
      const content =
        count && !shown?.exact ? "It has no answers at this ratio yet." : (shown?.run.verdict ?? waiting(shown?.run));
      // Off a counted ratio the text is shorter. The box keeps its height, so that the slider stays under the pointer.
      if (!store.state.draft.followUps.length || count) element.style.minHeight = "";
      else if (written[0] && element.offsetHeight) element.style.minHeight = `${element.offsetHeight}px`;
      if ([headline, number, content].every((part, at) => part === written[at])) return;
      written = [headline, number, content];
      const own = typeof content === "string" ? content : worded(content, /** @type {Run} */ (shown?.run), showPlace);
      fill(sentence, headline ?? own);
      fill(latest, ...(headline ? [h("b", {}, `Question ${number}: `), own] : []));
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

/** @param {Store} store @param {number | null} ratio */
function aboutCount({ state: { comparison, draft } }, ratio) {
  const source = comparison?.file ? `Saved runs, from ${comparison.file}. ` : "";
  return `${source}Over ${draft.followUps.length + 1} questions${ratio === null ? "" : `, with ${sliderWords(ratio, draft.bySize)}`}:`;
}

/** @param {Store} store @param {NonNullable<ReturnType<typeof onShow>>} shown */
function about(store, { run, columns, exact }) {
  const { comparison, status, draft } = store.state;
  const source = {
    live: "",
    earlier: "An earlier run of this example, made once by this server. ",
    saved: comparison?.file ? `A saved run, from ${comparison.file}. ` : "",
  }[run.origin];
  const alone = draft.followUps.length
    ? `Question ${questionOnShow(store) + 1} of ${draft.followUps.length + 1} alone. `
    : "";
  const before = (status.run?.state === "error" && !run.interrupted ? "From before the error. " : "") + alone;
  const ratio = sliderRatio(store);
  if (run.streaming || run.ratio === null) return source + before;
  if (exact)
    return `${source}${before}With ${sliderWords(ratio, run.bySize)}${run.request.ratio_changes.length ? " by the end" : ""}:`;
  const behind = columns.filter((column) => !column.exact);
  const partly = behind.length < columns.filter(({ lane }) => lane.start.movable).length;
  const who = partly ? `For ${listed(behind.map((column) => column.name))}, the` : "The";
  const from = listed([...new Set(behind.map(({ lane }) => sliderPercent(lane.ratio ?? 0, run.bySize)))]);
  return [
    h("b", {}, `Preview of ${sliderPercent(ratio, run.bySize)}. `),
    `${alone}${who} answers are still those from ${from}. `,
    nextStep(store),
  ];
}

/** @param {Store} store */
function nextStep(store) {
  if (!store.settings.models.length) return ""; // an exported page, which has no model
  if (fetchesOnRelease(store)) return "Let go of the slider, or press Generate, for the real ones.";
  return `Press Generate for the real ones${store.settings.metered ? ", which uses GPU quota" : ""}.`;
}

/** The verdict's words. Those on how to serve a lane come last, and in smaller type.
 * @param {Verdict} verdict @param {Run} run @param {(place: Place, column: number) => void} showPlace */
function worded(verdict, run, showPlace) {
  const { text, lanes } = verdict;
  const starts = lanes.map(({ name, serving }) => (serving ? text.indexOf(` ${name}: ${serving.text}`) : -1));
  const end = Math.min(text.length, ...starts.filter((start) => start >= 0));
  const finding = linked({ ...verdict, text: text.slice(0, end) }, run, showPlace);
  return [finding, end < text.length && h("small", {}, text.slice(end))].flat();
}

/** A text, with a link to the answer's place in the context.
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
