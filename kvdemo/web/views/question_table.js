// Every question against every lane, at the slider's ratio. A question's own answers are one press away.

import { showQuestion } from "../actions/asking.js";
import { button, fill, h, row } from "../lib/dom.js";
import { sliderWords } from "../lib/format.js";
import { comparisonsOf, finishedRunsOf } from "../runs/questions.js";
import { wordsFor } from "../runs/strip_cells.js";
import { countOnShow, questionOnShow, sliderRatio, staleInputs } from "../state/derived.js";

const LONGEST = 200; // characters of a question

/** @param {Store} store @param {Asking | null} asking none in an exported page */
export function questionTable(store, asking) {
  const element = h("div", { id: "questions" });

  /** @param {State} state */
  function draw({ comparison: first, draft: { followUps, question, lanes }, waiting, beingAsked }) {
    if (!followUps.length) return fill(element);
    const [ratio, tally] = [sliderRatio(store), countOnShow(store)?.tally];
    const comparisons = first ? comparisonsOf(first, followUps) : [];
    const names = first
      ? first.prompt.names
      : lanes.map(({ strategy }) => store.settings.strategies[strategy]?.title ?? strategy);
    /** @param {FollowUp | null} followUp */
    const isPending = (followUp) => followUp !== null && (beingAsked === followUp || waiting.includes(followUp));

    /** @param {FollowUp | null} followUp @param {number} at */
    function line(followUp, at) {
      const [comparison, run] = [comparisons[at], comparisons[at]?.answerAt(ratio)];
      const text = (followUp?.question ?? first?.prompt.request.question ?? question) || "(no question)";
      const title = button(shortened(text), () => showQuestion(store, followUp), {
        id: `question-${at + 1}`,
        class: "kv-link",
        dir: "auto",
        disabled: !comparison,
        "aria-current": Boolean(comparison) && at === questionOnShow(store) && "true",
      });
      const reason = run && tally?.not_counted[at];
      const { basis = "expected", answers = [followUp?.expected ?? ""] } = run?.verdict ?? {};
      const notes = [answers[0] && `${basis}: ${shortened(answers.join(" or "))}`, reason && `not counted: ${reason}`];
      const remove =
        asking &&
        followUp &&
        button("✕", () => asking.remove(followUp), {
          id: `remove-question-${at + 1}`,
          "aria-label": `Remove question ${at + 1}`,
        });
      const state = isPending(followUp)
        ? beingAsked === followUp
          ? "answering…"
          : "waiting…"
        : unanswered(comparison);
      return h(
        "tr",
        { class: reason && "kv-uncounted" },
        h("th", { scope: "row" }, `${at + 1}. `, title, h("small", {}, notes.filter(Boolean).join("; "))),
        run ? run.lanes.map(outcomeCell) : h("td", { colspan: names.length, class: "kv-hint" }, state),
        h("td", {}, remove),
      );
    }

    const where = first?.runs.has(null) ? "Questions" : `With ${sliderWords(ratio, store.state.draft.bySize)}`;
    const head = h(
      "tr",
      {},
      h("th", {}, where),
      names.map((name) => h("th", { scope: "col" }, name)),
      h("td"),
    );
    const counts = tally?.lanes[0].text && tally.lanes.map(({ text }) => h("td", {}, text));
    const foot = counts && h("tr", { id: "counts" }, h("th", { scope: "row" }, "Count"), counts, h("td"));
    const table = h("table", { class: "kv-table kv-questions" }, head, [null, ...followUps].map(line), foot);

    const stale = staleInputs(store).length > 0;
    const open = followUps.filter((one, at) => !isPending(one) && (stale || !comparisons[at + 1]?.answerAt(ratio)));
    const firstIsOpen = !first?.answerAt(ratio) && !store.state.receiving;
    const words = stale ? "Ask them all again" : "Ask the unanswered questions";
    const again =
      asking &&
      (open.length > 0 || firstIsOpen) &&
      button(words + (store.settings.metered ? " (uses GPU quota)" : ""), () => asking.ask(open), { id: "ask-again" });
    const count = tally && !stale && h("p", { id: "count", class: "kv-sentence" }, tally.text);
    fill(element, count, h("div", { class: `kv-scroll${stale ? " kv-stale" : ""}` }, table), row(again));
  }

  store.watch(
    (state) => [
      state.comparison,
      state.draft,
      state.shownFollowUp,
      state.waiting,
      state.beingAsked,
      state.receiving,
      finishedRunsOf(state),
      countOnShow(store)?.tally,
    ],
    (state) => {
      const focused = element.contains(document.activeElement) && document.activeElement?.id;
      draw(state);
      if (!focused) return;
      const next = document.getElementById(focused) ?? document.querySelector("#follow-up textarea");
      /** @type {HTMLElement | null} */ (next)?.focus({ preventScroll: true });
    },
  );
  return element;
}

/** @param {string} text */
const shortened = (text) => (text.length > LONGEST ? `${text.slice(0, LONGEST).toWellFormed()}…` : text);

/** @param {Comparison | undefined} comparison */
function unanswered(comparison) {
  if (comparison?.current?.streaming) return "answering…";
  if (comparison?.current?.stopped) return "stopped";
  return comparison ? "not answered at this ratio" : "not asked of these caches";
}

/** @param {Lane} lane */
function outcomeCell({ run, judgement, result }) {
  const outcome = judgement?.outcome ?? "unsure";
  const { mark, words } = wordsFor(outcome, run.verdict);
  const title = `${words}: ${run.request.answer_prefix}${result?.text ?? ""}`;
  return h("td", { "data-outcome": outcome, title }, h("b", { role: "img", "aria-label": words }, mark || "–"));
}
