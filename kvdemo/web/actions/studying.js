// Starts the sweep, the timing and Deep-Thinking's study. Each keeps its result, whatever the others do.

export class Studying {
  /** @type {Partial<Record<StudyKind, import("../api/feed.js").Feed>>} */
  #feeds = {};

  /** @param {Store} store @param {Api} api */
  constructor(store, api) {
    this.store = store;
    this.api = api;
  }

  /** The last result stays until the first message of the next. @param {StudyKind} kind @param {object} order */
  async start(kind, order) {
    const { store } = this;
    const { draft, study } = store.state;
    this.#feeds[kind]?.abandon();
    const feed = (this.#feeds[kind] = this.api.start(kind, order));
    /** @type {any[]} */
    let messages = [];
    /** @param {boolean} complete */
    const keep = (complete) => messages.length && store.update({ [kind]: { draft, study, messages, complete } });
    store.progress(kind, "Starting");
    const ending = await feed.follow(
      (arrived) => {
        messages = [...messages, ...arrived];
        keep(false);
        store.progress(kind, "Running", messages.at(-1).fraction);
      },
      (text, fraction) => store.progress(kind, text, fraction),
    );
    if (ending === "abandoned") return;
    keep(ending === "finished");
    store.say(kind, ending === "stopped" ? "Stopped." : "Done.", "done");
  }

  /** @param {StudyKind} kind */
  stop(kind) {
    this.#feeds[kind]?.stop();
  }
}
