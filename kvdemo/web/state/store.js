// The page's one state. Actions change it, and views follow it. types.d.ts lists its fields.

import { percent } from "../lib/format.js";

/** @type {MapView} */
export const WHOLE_VIEW = { layer: null, head: null, mean: false, positions: null, steps: null };

export class Store {
  /** @type {(() => void)[]} */
  #watchers = [];

  /** @param {Settings} settings @param {Pick<State, "draft"> & Partial<State>} start */
  constructor(settings, start) {
    this.settings = settings;
    /** @type {State} */
    this.state = {
      study: { options: { steps: "12" }, file: null },
      scale: {
        shape: Object.keys(settings.shapes)[0],
        uploaded: {},
        tokens: "32768",
        newTokens: "256",
        batch: "8",
        memory: "24",
      },
      replaced: [],
      link: "",
      tab: "compare",
      comparison: null,
      typedFollowUp: { question: "", expected: "" },
      shownFollowUp: null,
      beingAsked: null,
      waiting: [],
      revision: 0,
      receiving: false,
      sweep: null,
      think: null,
      view: WHOLE_VIEW,
      focus: null,
      pointed: null,
      thinker: null,
      enlarged: null,
      slices: 0,
      dragging: false,
      status: {},
      ...start,
    };
  }

  /** @param {Partial<State>} changes */
  update(changes) {
    this.state = { ...this.state, ...changes };
    for (const watcher of this.#watchers) watcher();
  }

  /**
   * Call `render` now, and whenever one of the values that `select` picks has changed.
   * @param {(state: State) => unknown[]} select @param {(state: State) => void} render
   */
  watch(select, render) {
    /** @type {unknown[] | undefined} */
    let last;
    const watcher = () => {
      const [before, now] = [last, select(this.state)];
      last = now;
      if (!before || now.some((value, index) => value !== before[index])) render(this.state);
    };
    this.#watchers.push(watcher);
    watcher();
  }

  /** After a comparison has changed in place. @param {Partial<State>} more */
  revise(more = {}) {
    this.update({ revision: this.state.revision + 1, ...more });
  }

  /** @param {Partial<MapView>} changes */
  look(changes) {
    this.update({ view: { ...this.state.view, ...changes } });
  }

  /** @param {StatusName} name @param {string} text @param {Status["state"]} state */
  say(name, text = "", state = "idle") {
    this.update({ status: { ...this.state.status, [name]: { text, state } } });
  }

  /** @param {StatusName} name @param {string} text */
  progress(name, text, fraction = 0) {
    this.say(name, fraction ? `${text}, ${percent(fraction)}` : text, "busy");
  }

  /**
   * Wrap an action, so that its failure is shown in a status line.
   * @template {unknown[]} Given
   * @param {StatusName} name @param {(...given: Given) => unknown} action
   * @returns {(...given: Given) => Promise<void>}
   */
  guard(name, action) {
    return async (...given) => {
      try {
        await action(...given);
      } catch (error) {
        this.say(name, error instanceof Error ? error.message : `${error}`, "error");
      }
    };
  }
}
