// Starts the sweep and Deep-Thinking's study. Each keeps its result, whatever the other does.

import { answerKeys } from "../runs/answer_key.js";
import { staleInputs } from "../state/derived.js";

export class Studying {
  /** @type {Partial<Record<StudyKind, import("../api/feed.js").Feed>>} */
  #feeds = {};
  /** @type {Partial<Record<StudyKind, StudyResult<any> | null>>} */
  #finished = {};
  /** The order of a sweep that waits for its suggested answer. @type {object | null} */
  #waiting = null;

  /** @param {Store} store @param {Api} api */
  constructor(store, api) {
    this.store = store;
    this.api = api;
  }

  /** A finished result comes back if the next fails, or is stopped before it has any of its own.
   * @param {StudyKind} kind @param {{request?: RunRequest}} order */
  async start(kind, order) {
    const { store } = this;
    const { draft, study } = store.state;
    this.#feeds[kind]?.abandon();
    if (kind === "sweep") this.#waiting = null;
    /** @type {string | null} */
    let suggested = null;
    if (kind === "sweep" && order.request && !order.request.expected) {
      this.#waiting = order;
      suggested = await this.#suggestion(order.request);
      if (this.#waiting !== order) return;
      this.#waiting = null;
      order = { ...order, request: { ...order.request, expected: suggested } };
    }
    const feed = (this.#feeds[kind] = this.api.start(kind, order));
    /** @type {any[]} */
    let messages = [];
    let shown = false;
    if (store.state[kind]?.complete) this.#finished[kind] = store.state[kind];
    const restore = () => this.#finished[kind] && store.update({ [kind]: this.#finished[kind] });
    /** @param {boolean} complete */
    const keep = (complete) =>
      messages.length && store.update({ [kind]: { draft, study, messages, complete, suggested } });
    store.progress(kind, "Starting");
    const ending = await feed
      .follow(
        (arrived) => {
          messages = [...messages, ...arrived];
          const { fraction, step, points } = messages.at(-1);
          shown ||= points?.length !== 0;
          if (shown) keep(false);
          store.progress(kind, step ? `Step ${step} of ${study.options.steps}` : "Running", fraction);
        },
        (text, fraction) => store.progress(kind, text, fraction),
      )
      .catch((error) => {
        restore();
        throw error;
      });
    if (ending === "abandoned") return;
    if (ending === "finished") keep(true);
    else if (!shown) restore();
    store.say(kind, ending === "stopped" ? "Stopped." : "Done.", "done");
  }

  /** The answer that the board would go by. @param {RunRequest} request @returns {Promise<string | null>} */
  async #suggestion(request) {
    const { store } = this;
    const { comparison } = store.state;
    if (comparison && !staleInputs(store).length && answerKeys.get(comparison)?.declined) return null;
    store.progress("sweep", "Looking for the answer in the text");
    return (await this.api.call("find_answer", { request })).answer;
  }

  /** @param {StudyKind} kind */
  stop(kind) {
    if (kind === "sweep" && this.#waiting) {
      this.#waiting = null;
      this.store.say(kind, "Stopped.", "done");
    }
    this.#feeds[kind]?.stop();
  }
}
