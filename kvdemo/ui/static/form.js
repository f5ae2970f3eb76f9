// The request being edited. Gradio holds the plain fields, and this holds the lanes, the picture and the rest.

import { whole } from "./dom.js";
import { evicts, follows } from "./run.js";

const EXTRAS = ["context_ids", "question_ids", "forced_ids", "ratio_changes"]; // no control shows these

export class Form extends EventTarget {
  values = {};
  lanes = [];
  image = null;
  extras = {};
  percent = 50;
  #outgoing = {};

  /** `push` makes Gradio ask for `outgoing`. */
  constructor(settings, push) {
    super();
    Object.assign(this, { settings, push, strategies: settings.drawing.strategies });
  }

  changed(what) {
    this.dispatchEvent(new Event(what));
  }

  /** Take Gradio's values. An edited text replaces the ids that stood in for it. */
  note(names, values) {
    const before = this.values;
    this.values = Object.fromEntries(names.map((name, at) => [name, values[at]]));
    const edited = ["model", "context", "question", "answer_prefix"].filter((name) => before[name] !== this.values[name]);
    for (const name of edited) if (this.values[name] !== this.#outgoing[name]) delete this.extras[`${name}_ids`];
    if (edited.length) this.changed("prompt");
  }

  outgoing(names) {
    return names.map((name) => this.#outgoing[name] ?? null);
  }

  set(changes) {
    this.values = this.#outgoing = { ...this.values, ratio: this.percent, ...changes };
    this.push();
    this.changed("prompt");
  }

  slide(percent) {
    this.percent = percent;
    delete this.extras.ratio_changes;
    for (const lane of this.lanes) if (follows(lane, this.strategies[lane.strategy])) lane.ratio = percent / 100;
  }

  /** A lane that follows the slider, with default options. */
  newLane(strategy) {
    return { strategy, ratio: this.strategies[strategy].evicts ? this.percent / 100 : null, budget: null, options: {}, pinned: false };
  }

  /** Take the parts of a checked request that Gradio does not hold. */
  take(request) {
    const lanes = structuredClone(request.lanes);
    const moving = lanes.filter((lane) => follows(lane, this.strategies[lane.strategy]));
    if (moving.length) this.percent = Math.round(100 * moving[0].ratio);
    if (!request.ratio_changes.length) moving.forEach((lane) => (lane.pinned = lane.ratio !== moving[0].ratio));
    Object.assign(this, { lanes, image: request.image });
    this.extras = Object.fromEntries(EXTRAS.filter((name) => request[name]?.length).map((name) => [name, request[name]]));
    this.changed("lanes");
  }

  /** Fill everything from a checked request. Returns a warning if its model is not offered here. */
  load(request, example = null) {
    this.take(request);
    const shown = Object.fromEntries(Object.entries(request).filter(([name]) => name in this.values));
    const offered = this.settings.models.includes(request.model);
    this.set({ ...shown, example, model: offered ? request.model : this.values.model });
    return offered ? "" : `It names the model ${request.model}, which this page does not offer.`;
  }

  /** Put a lane of a sweep into the comparison, in place of its like if there is one. */
  adopt(lane) {
    const like = this.lanes.findIndex((other) => other.strategy === lane.strategy);
    this.lanes[like < 0 ? Math.min(3, this.lanes.length) : like] = structuredClone(lane);
    if (evicts(lane, this.strategies[lane.strategy])) this.slide(Math.round(100 * lane.ratio));
    this.set({});
    this.changed("lanes");
  }

  get request() {
    const { example, ratio, ...values } = this.values;
    const limit = this.settings.maxCharacters;
    for (const name of ["context", "question", "answer_prefix"]) {
      const text = values[name] ?? "";
      const length = text.length > limit ? text.length - (text.match(/[\uD800-\uDBFF]/g)?.length ?? 0) : 0;
      if (length > limit) throw new Error(`The ${name} has ${whole(length)} characters; the limit is ${whole(limit)}.`);
    }
    return structuredClone({ ...values, ...this.extras, image: this.image, lanes: this.lanes });
  }
}
