// Starts comparisons, follows their messages, and carries the slider to the server.

import { debounce } from "../lib/timers.js";
import { Comparison } from "../runs/comparison.js";
import { exampleIn, isUntouched, sliderRatio, staleInputs } from "../state/derived.js";
import { fromForm, toRequest } from "../state/draft.js";
import { WHOLE_VIEW } from "../state/store.js";

export class Comparing {
  /** @type {import("../api/feed.js").Feed | null} */
  #feed = null;
  /** The feed's own run has not ended. After it, only the slider's other runs arrive. */
  #running = false;
  /** The one that the feed fills. @type {Comparison | null} */
  #comparison = null;
  /** The slider has moved since that run began. */
  #moved = false;
  /** The recording that is on its way to the board. @type {Promise<unknown> | null} */
  #loading = null;
  /** Hears when answers at the slider's ratio are wanted, so that the follow-up questions can be asked there too. */
  onFetch = () => {};

  /** @param {Store} store @param {Api | null} api none in an exported page */
  constructor(store, api) {
    this.store = store;
    this.api = api;
    this.generate = store.guard("run", () => {
      this.#generateSoon.cancel();
      for (const name of /** @type {const} */ (["input", "link"]))
        if (store.state.status[name]?.state === "error") store.say(name);
      const run = this.#run(true);
      this.onFetch();
      return run;
    });
  }

  /** Whether the form's own question is being answered. */
  get running() {
    return this.#running;
  }

  /** Runs the draft. Ratios that the same inputs have answers for are not answered again.
   * @param {boolean} steered whether the slider moves the run while it writes */
  #run(steered) {
    const { store, api } = this;
    const { draft, comparison: shown } = store.state;
    const request = toRequest(draft, store.settings);
    const comparison = shown && !shown.file && !staleInputs(store).length ? shown : new Comparison(draft);
    comparison.steered = steered;
    return api && this.#follow(api.start("run", { request, answered: comparison.answered }), comparison);
  }

  /** A run that was asked for with Generate has not ended. @returns {boolean} */
  get #busy() {
    return this.#running && this.#comparison?.steered === true;
  }

  /** Put a comparison on the board, or empty it. @param {Comparison | null} comparison */
  show(comparison) {
    this.#abandon();
    this.store.update({ comparison, view: WHOLE_VIEW, focus: null, receiving: false });
    this.store.say("run");
  }

  /** If the draft is an example, show its recording. For a model that has none, another model's stands in. */
  async showExample() {
    const { store, api } = this;
    const { draft } = store.state;
    if (!api || !isUntouched(draft, store.settings, true)) return;
    const index = exampleIn(draft, store.settings);
    const [example, recordings] = [store.settings.examples[index], store.settings.recordings[index]];
    store.say("input", example.note);
    const offered = store.settings.models.map(({ name }) => name);
    const model = [draft.model, ...offered, ...Object.keys(recordings)].find((name) => name in recordings);
    if (!model) return;
    this.#abandon();
    const loading = (this.#loading = api.recordings.messages(recordings[model]));
    store.progress("run", "Loading the recording");
    const messages = await loading.catch((/** @type {Error} */ error) => error);
    if (this.#loading !== loading) return;
    if (messages instanceof Error) return store.say("run", `The recording did not load. ${messages.message}`, "error");
    // Like a saved file's, another model's answers take no part in what the visitor runs next.
    const comparison = new Comparison(
      { ...fromForm(example), model: draft.model },
      model === draft.model ? null : model,
    );
    for (const message of messages) comparison.receive(message, "recorded");
    this.show(comparison);
    if (!comparison.answerAt(sliderRatio(store))) this.release(); // a reload may have left the slider between ratios
  }

  stop() {
    this.#fetchSoon.cancel();
    this.#generateSoon.cancel();
    this.#feed?.stop();
  }

  /** @param {number} percent */
  slide(percent) {
    const { store } = this;
    const { draft, comparison, status } = store.state;
    if (!store.state.dragging) store.update({ dragging: true });
    this.#fetchSoon.cancel();
    if (percent === draft.percent && draft.wrongPercent === null) return;
    this.#moved = true;
    for (const one of comparison ? [comparison, ...comparison.followUps.values()] : []) one.leaveCurrent();
    store.update({ draft: { ...draft, percent, wrongPercent: null, ratio_changes: [] } });
    if (!this.#running && status.run?.text) store.say("run");
    if (this.#busy || !this.#running) this.#feed?.setRatio(sliderRatio(store));
  }

  /** Let the slider set sizes, or shares removed. @param {boolean} bySize */
  measureBy(bySize) {
    const { store } = this;
    this.runAfter(() =>
      store.update({ draft: { ...store.state.draft, bySize, wrongPercent: null, ratio_changes: [] } }),
    );
  }

  /** Make a change. If it alone outdates the answers, and that costs no quota, the lanes answer again.
   * @param {() => void} change */
  runAfter(change) {
    const { store } = this;
    const live = fetchesOnRelease(store) || this.#generateSoon.waiting || (this.#running && !store.settings.metered);
    change();
    if (live && store.state.tab === "compare") this.#generateSoon();
  }

  // Arrow keys pass through a list's other choices.
  #generateSoon = debounce(() => (this.#running || staleInputs(this.store).length) && this.generate(), 500);

  /** Between answered ratios this fetches the real answers, unless that would cost quota or replace an opened report. */
  release() {
    const { store } = this;
    store.update({ dragging: false });
    if (store.state.tab !== "calculator") this.#fetchSoon(); // the calculator needs no answers
  }

  // Arrow keys release the slider at every press.
  #fetchSoon = debounce(() => {
    const { store } = this;
    if (!fetchesOnRelease(store) || this.#busy) return;
    if (!store.state.comparison?.at(sliderRatio(store))?.exact) store.guard("run", () => this.#run(false))();
    this.onFetch();
  }, 250);

  /** @param {import("../api/feed.js").Feed} feed @param {Comparison} comparison */
  async #follow(feed, comparison) {
    const { store } = this;
    this.#abandon();
    [this.#feed, this.#comparison, this.#running, this.#moved] = [feed, comparison, true, false];
    this.store.revise({ receiving: true });
    store.progress("run", "Starting");
    try {
      const ending = await feed.follow(
        (messages) => this.#receive(messages, comparison),
        (text, fraction) => store.progress("run", text, fraction),
      );
      if (ending === "stopped" && this.#running) store.say("run", "Stopped.", "done");
    } finally {
      if (this.#feed === feed) {
        this.#forgetFeed();
        this.store.revise({ receiving: false });
      }
    }
  }

  /** @param {ComparisonMessage[]} messages @param {Comparison} comparison */
  #receive(messages, comparison) {
    const { store } = this;
    for (const message of messages) comparison.receive(message, "live");
    if (store.state.comparison === comparison) this.store.revise();
    else if (comparison.current) this.store.revise({ comparison, view: viewFor(comparison, store.state), focus: null });
    const run = comparison.current;
    if (run?.streaming) store.progress("run", `Writing token ${Math.min(run.steps + 1, run.limit)} of ${run.limit}`);
    if (!run || !messages.some((message) => message.type === "finished")) return;
    this.#running = false;
    store.say("run", run.stopped ? "Stopped." : "Done.", "done");
    if (this.#moved) this.#feed?.setRatio(sliderRatio(store)); // the other runs start from there
    // The slider may stand where this run has no answers: a move can come too late for some lane.
    if (this.#moved && !store.state.dragging && !run.stopped) this.release();
  }

  #abandon() {
    this.#fetchSoon.cancel();
    this.#generateSoon.cancel();
    this.#loading = null;
    this.#feed?.abandon();
    this.#forgetFeed();
  }

  #forgetFeed() {
    const run = this.store.state.comparison?.current;
    if (run?.streaming) run.interrupted = true;
    [this.#feed, this.#comparison, this.#running] = [null, null, false];
  }
}

/** @param {Store} store */
export function fetchesOnRelease(store) {
  const { comparison, draft } = store.state;
  return (
    Boolean(comparison) &&
    !comparison?.file &&
    !store.settings.metered &&
    !store.settings.static &&
    draft.wrongPercent === null &&
    !staleInputs(store).length
  );
}

/** The layer, head and zoom stay for as long as they still fit. @param {Comparison} next @param {State} state @returns {MapView} */
function viewFor({ prompt }, { comparison, view }) {
  const before = comparison?.prompt;
  const sameModel = `${before?.layer_heads}` === `${prompt.layer_heads}`;
  return {
    ...WHOLE_VIEW,
    ...(sameModel && { layer: view.layer, head: view.head, mean: view.mean }),
    ...(before?.context_ids.length === prompt.context_ids.length && { positions: view.positions }),
  };
}
