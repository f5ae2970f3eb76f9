// Follow-up questions. They run one after another, each at one ratio, on the caches of the form's own question.

import { whole } from "../lib/format.js";
import { Comparison } from "../runs/comparison.js";
import { markBorrowed, withoutBorrowed } from "../state/borrowed.js";
import { sliderRatio, staleInputs } from "../state/derived.js";
import { toRequest } from "../state/draft.js";
import { alike, dropWithTheirText } from "./follow_up_list.js";

const MOST_FOLLOW_UPS = 20;

export class Asking {
  /** @type {import("../api/feed.js").Feed | null} */
  #feed = null;
  /** The first question's comparison, and the follow-up's own that the feed fills. @type {Comparison[]} */
  #filling = [];
  /** The one to put on show once it starts. @type {FollowUp | null} */
  #awaited = null;

  /** @param {Store} store @param {Api} api @param {Comparing} comparing */
  constructor(store, api, comparing) {
    this.store = store;
    this.api = api;
    this.comparing = comparing;
    this.submit = store.guard("ask", () => this.#submit());
    comparing.onFetch = () => this.catchUp();
    store.watch(
      ({ comparison }) => [comparison, comparing.running],
      ({ comparison }) => {
        const replaced = comparison !== this.#filling[0] || (comparing.running && !hasLiveCaches(store));
        if (this.#feed && replaced) this.#abandon();
        this.#next();
      },
    );
    store.watch(
      ({ comparison }) => [comparison],
      ({ comparison, draft, status }) => {
        if (status.ask?.state !== "busy") store.say("ask");
        // A follow-up that has become the form's own question counts once.
        const twin = draft.followUps.find(({ question }) => comparison && alike(question, comparison.inputs.question));
        if (twin && !comparison?.file) this.remove(twin);
      },
    );
    dropWithTheirText(store);
  }

  /** Ask what is in the box. The text stays there until the question is on the list. */
  async #submit() {
    const { store } = this;
    const typed = store.state.typedFollowUp;
    const followUp = { question: typed.question.trim(), expected: typed.expected.trim() };
    if (!followUp.question) throw new Error("Type a question first.");
    await this.#checkLength(followUp);
    const { draft } = store.state;
    if (alike(followUp.question, draft.question)) {
      throw new Error("That is question 1, which is counted already.");
    }
    // A question counts once. Asked again, it takes the new expected answer.
    const twin = draft.followUps.find(({ question }) => alike(question, followUp.question));
    if (!twin && draft.followUps.length >= MOST_FOLLOW_UPS) {
      throw new Error(`The page keeps ${MOST_FOLLOW_UPS} follow-up questions. Remove one first.`);
    }
    const asked = Object.assign(twin ?? followUp, followUp);
    const followUps = twin ? [...draft.followUps] : [...draft.followUps, asked];
    store.update({ draft: { ...draft, followUps } });
    if (store.state.typedFollowUp === typed) store.update({ typedFollowUp: { question: "", expected: "" } });
    store.say("ask");
    this.ask([asked], asked);
  }

  /** @param {FollowUp} followUp */
  async #checkLength(followUp) {
    const count = await this.api.call("count", { request: followUpRequest(this.store, followUp) });
    const total = count ? count.context + count.question + count.new : 0;
    if (!count || total <= count.limit) return;
    throw new Error(
      `With this question there would be ${whole(total)} tokens, and the limit is ${whole(count.limit)}. Shorten it.`,
    );
  }

  /**
   * Answer these at the slider's ratio. The form's own question goes first, if it has no answer there.
   * @param {FollowUp[]} followUps @param {FollowUp | null} shown the one to put on show
   */
  ask(followUps, shown = null) {
    const { store, comparing } = this;
    const { comparison, draft } = store.state;
    if (draft.ratio_changes.length) store.update({ draft: { ...draft, ratio_changes: [] } });
    // An opened report's answers came from other caches, so a live count has to ask its questions again.
    const reopened = comparison?.file && !staleInputs(store).length ? this.#answeredBefore() : [];
    const ready = hasLiveCaches(store) && comparison?.answerAt(sliderRatio(store));
    if (!ready && !comparing.running) comparing.generate();
    this.#awaited = shown ?? this.#awaited;
    this.#enqueue([...reopened, ...followUps]);
  }

  /** After the slider has moved: the questions that these caches' context has answered at other ratios. */
  catchUp() {
    if (hasLiveCaches(this.store)) this.#enqueue(this.#answeredBefore());
  }

  #answeredBefore() {
    const { comparison, draft, beingAsked } = this.store.state;
    return draft.followUps.filter((one) => one === beingAsked || comparison?.followUps.get(one)?.runs.size);
  }

  /** @param {FollowUp} followUp */
  remove(followUp) {
    const { store } = this;
    if (store.state.beingAsked === followUp) this.#abandon();
    store.state.comparison?.followUps.delete(followUp);
    const { draft } = store.state;
    store.update({ draft: { ...draft, followUps: draft.followUps.filter((one) => one !== followUp) } });
    this.#next();
  }

  stop() {
    const { store } = this;
    store.update({ waiting: [] });
    this.#feed?.stop();
  }

  /** @param {FollowUp[]} followUps */
  #enqueue(followUps) {
    this.store.update({ waiting: [...new Set([...this.store.state.waiting, ...followUps])] });
    this.#next();
  }

  #next() {
    const { store } = this;
    const { comparison, draft, waiting } = store.state;
    if (this.#feed || this.comparing.running || !waiting.length) return;
    if (!comparison || !hasLiveCaches(store)) return store.update({ waiting: [] });
    const [followUp, ...rest] = waiting;
    const answered = comparison.followUps.get(followUp)?.answerAt(sliderRatio(store));
    if (draft.followUps.includes(followUp) && !answered) {
      return void store.guard("ask", () => this.#answer(comparison, followUp, rest))();
    }
    store.update({ waiting: rest });
    if (answered) this.#showIfAwaited(followUp);
    this.#next();
  }

  /** @param {Comparison} first @param {FollowUp} followUp @param {FollowUp[]} rest those that wait behind it */
  async #answer(first, followUp, rest) {
    const { store } = this;
    const comparison = first.followUps.get(followUp) ?? new Comparison(first.inputs, null, first);
    /** @type {import("../api/feed.js").Feed | null} */
    let feed = null;
    let note = "";
    /** @param {(ComparisonMessage | RecompressedMessage)[]} messages */
    const receive = (messages) => {
      for (const message of messages) {
        if (message.type === "recompressed") note = message.text;
        else comparison.receive(message, "live");
      }
      const run = comparison.current;
      if (!run) return;
      first.followUps.set(followUp, comparison);
      this.#showIfAwaited(followUp);
      store.revise();
      if (run.streaming) store.progress("ask", `Writing token ${Math.min(run.steps + 1, run.limit)} of ${run.limit}`);
    };
    try {
      feed = this.#feed = this.api.start("ask", { request: followUpRequest(store, followUp) });
      this.#filling = [first, comparison];
      store.update({ waiting: rest, beingAsked: followUp });
      store.progress("ask", "Starting");
      const ending = await feed.follow(receive, (text, fraction) => store.progress("ask", text, fraction));
      if (ending === "abandoned") return;
      const stopped = ending === "stopped" && !comparison.runs.has(comparison.current?.ratio ?? null);
      store.say("ask", stopped ? "Stopped, so this question is not counted." : `Done. ${note}`.trim(), "done");
    } catch (error) {
      store.update({ waiting: [] });
      throw error;
    } finally {
      if (this.#feed === feed) this.#release();
      this.#next();
    }
  }

  /** @param {FollowUp} followUp */
  #showIfAwaited(followUp) {
    if (this.#awaited !== followUp) return;
    this.#awaited = null;
    showQuestion(this.store, followUp);
  }

  #abandon() {
    this.#feed?.abandon();
    this.#release();
    this.store.say("ask");
  }

  #release() {
    const run = this.#filling[1]?.current;
    if (run?.streaming) run.interrupted = true;
    [this.#feed, this.#filling] = [null, []];
    this.store.revise({ beingAsked: null });
  }
}

/** Put a question's answers on the board. @param {Store} store @param {FollowUp | null} followUp null for the first */
export function showQuestion(store, followUp) {
  store.update({ shownFollowUp: followUp, focus: null, view: { ...store.state.view, steps: null } });
}

/** Whether the comparison on the board is this server's, and of what the form says. @param {Store} store */
export function hasLiveCaches(store) {
  const { comparison } = store.state;
  return Boolean(comparison) && !comparison?.file && !staleInputs(store).length;
}

/** The form's request, less all that suits only its own question. @param {Store} store @param {FollowUp} followUp */
function followUpRequest({ state, settings }, followUp) {
  const draft = withoutBorrowed(markBorrowed(state.draft, settings), settings);
  const asked = { ...followUp, answer_prefix: "", question_ids: null, forced_ids: null, ratio_changes: [] };
  return toRequest({ ...draft, ...asked }, settings);
}
