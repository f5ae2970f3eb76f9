// Starts the sweep and Deep-Thinking's study. Each keeps its result, whatever the other does.

export class Studying {
  /** @type {Partial<Record<StudyKind, import("../api/feed.js").Feed>>} */
  #feeds = {};
  /** @type {Partial<Record<StudyKind, StudyResult<any> | null>>} */
  #finished = {};

  /** @param {Store} store @param {Api} api */
  constructor(store, api) {
    this.store = store;
    this.api = api;
  }

  /** A finished result comes back if the next is stopped or fails. @param {StudyKind} kind @param {object} order */
  async start(kind, order) {
    const { store } = this;
    const { draft, study } = store.state;
    this.#feeds[kind]?.abandon();
    const feed = (this.#feeds[kind] = this.api.start(kind, order));
    /** @type {any[]} */
    let messages = [];
    if (store.state[kind]?.complete) this.#finished[kind] = store.state[kind];
    const restore = () => this.#finished[kind] && store.update({ [kind]: this.#finished[kind] });
    /** @param {boolean} complete */
    const keep = (complete) => messages.length && store.update({ [kind]: { draft, study, messages, complete } });
    store.progress(kind, "Starting");
    const ending = await feed
      .follow(
        (arrived) => {
          messages = [...messages, ...arrived];
          const { fraction, step, points } = messages.at(-1);
          if (points?.length !== 0) keep(false);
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
    else restore();
    store.say(kind, ending === "stopped" ? "Stopped." : "Done.", "done");
  }

  /** @param {StudyKind} kind */
  stop(kind) {
    this.#feeds[kind]?.stop();
  }
}
