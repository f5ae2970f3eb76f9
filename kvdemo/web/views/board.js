// The lanes side by side, over the text. It decides when the maps are drawn, since drawing takes time from the model.

import { AT_REST } from "../charts/heatmap.js";
import { h } from "../lib/dom.js";
import { debounce } from "../lib/timers.js";
import { AttentionSlice } from "../runs/attention.js";
import { tellingWord } from "../runs/focus.js";
import { comparisonOnShow, countOnShow, onShow, resultsAndInputs, staleInputs } from "../state/derived.js";
import { Card } from "./card.js";
import { laneDialog } from "./lane_dialog.js";
import { mapTools } from "./map_tools.js";
import { MemoryChart } from "./memory_chart.js";
import { TextPanel } from "./text_panel.js";
import { tooltip } from "./tooltip.js";

const REST = 100; // while streaming, drawing takes at most one part in this many: the model may share the CPU
const LONGEST_REST = 1000; // milliseconds
const AROUND_PLACE = 24; // tokens
const WHOLE_REPLY = 64; // tokens: longer replies scroll in their boxes
const SCROLLBAR = 20; // pixels, at most

export class Board {
  /** @type {Card[]} */
  cards = [];
  #grid = h("div", { class: "kv-lanes", id: "lanes" });
  #drawing = 0;
  #notBefore = 0;
  #zooming = false;
  tip = tooltip();
  /** The answers' boxes only grow while a question stays, so that the maps stand still as the slider moves. */
  #tallest = { height: 0, width: 0, of: /** @type {Comparison | null} */ (null) };
  #answers = new ResizeObserver((entries) => {
    const { width, height } = entries[0].contentRect;
    if (!width) return;
    const earlier = Math.abs(width - this.#tallest.width) < SCROLLBAR ? this.#tallest.height : 0;
    this.#holdAnswers(Math.max(earlier, height, ...entries.map(({ contentRect }) => contentRect.height)), width);
  });

  /** @param {Store} store @param {Api | null} api @param {(index: number) => HTMLElement} titleOf a card's heading */
  constructor(store, api, titleOf) {
    this.store = store;
    this.api = api;
    this.titleOf = titleOf;
    /** @type {Frame} */
    this.frame = { view: store.state.view, positions: 1, place: null, settings: store.settings };
    this.text = new TextPanel(store);
    this.memory = new MemoryChart(store);
    this.under = h("div", { class: "kv-under" }, mapTools(store), this.text.element, this.memory.element);
    this.element = h("div", { id: "kv-board" }, this.#grid, this.under, laneDialog(this));
    // A redraw would take the zoom box out from under the pointer.
    this.#grid.addEventListener(
      "pointerdown",
      ({ target }) => (this.#zooming = Boolean(/** @type {Element} */ (target).closest(".kv-plot"))),
    );
    for (const name of ["pointerup", "pointercancel"]) addEventListener(name, () => (this.#zooming = false), true);
    store.watch(
      (state) => [...resultsAndInputs(state), state.view],
      (state) => this.#update(state),
    );
    store.watch(
      ({ focus }) => [focus],
      () => this.#drawText(),
    );
    store.watch(
      ({ pointed }) => [pointed],
      ({ pointed }) => this.#markAt("pointed", pointed),
    );
  }

  /** @param {State} state */
  #update({ draft, view }) {
    const { store } = this;
    const [comparison, shown] = [comparisonOnShow(store), onShow(store)];
    this.#resize(draft.lanes.length);
    if (this.#tallest.of !== comparison) this.#holdAnswers(0, 0);
    this.#tallest.of = comparison;
    const run = shown?.run;
    const place = run?.verdict?.place ?? comparison?.place ?? null;
    const reframed = this.#reframe({ ...this.frame, view, positions: (run && comparison?.positions) ?? 1, place });
    const stale = staleInputs(store).length > 0;
    const counts = countOnShow(store)?.tally?.lanes;
    const changes = this.cards.map((card, at) => {
      const column = shown?.columns[at];
      const same = column?.lane.start.spec.strategy === draft.lanes[at].strategy || !stale;
      return column && same ? card.write(column, stale, counts?.[at].text ?? "") : card.introduce(draft.lanes[at]);
    });
    this.under.hidden = !this.cards.some((card) => card.column);
    this.under.classList.toggle("kv-stale", stale);
    if (!run) return;
    this.memory.reserve(run);
    this.#grid.classList.toggle("kv-long", run.limit > WHOLE_REPLY);

    // The visitor waits for what they have asked to see, but not for the maps to follow every token.
    const asked = changes.map((change) => reframed || change === "lane" || change === "preview");
    this.cards.forEach((card, at) => {
      if (asked[at] && !this.#zooming) card.drawMaps(this.#patience(run), reframed || changes[at] === "lane");
    });
    if (changes.some((change, at) => change === "tokens" && (!asked[at] || this.#zooming))) this.#drawWhenRested(run);
    if (run.streaming && changes.includes("lane")) this.#drawText(); // before the last run's text is laid out again
    if (asked.includes(true)) this.#drawRestSoon();
    this.#fetchAttention();
  }

  /** @param {number} height @param {number} width */
  #holdAnswers(height, width) {
    Object.assign(this.#tallest, { height, width });
    for (const { answer } of this.cards) answer.element.style.setProperty("--tallest-answer", `${height}px`);
  }

  /** Whether the maps' axes or view have changed. @param {Frame} frame */
  #reframe(frame) {
    const [before, after] = [this.frame, frame].map(({ view, positions }) => JSON.stringify([view, positions]));
    this.frame = frame;
    this.#markAt("place", frame.place && (frame.place.start + frame.place.stop - 1) / 2);
    return before !== after;
  }

  /** A line through every map. @param {string} name @param {number | null} position */
  #markAt(name, position) {
    const [first, stop] = this.frame.view.positions ?? [0, this.frame.positions];
    const across = position === null ? -9 : (position + 0.5 - first) / (stop - first);
    const value = `${(100 * across).toFixed(2)}%`;
    // Set on the grid, it would have the browser restyle all that is in the cards.
    for (const { style } of this.cards.flatMap((card) => card.marks)) style.setProperty(`--${name}`, value);
  }

  /** @param {number} count */
  #resize(count) {
    while (this.cards.length > count) this.cards.pop()?.dispose();
    for (let at = this.cards.length; at < count; at++) {
      this.cards.push(new Card(this, at, this.titleOf(at)));
      this.#grid.append(this.cards[at].element);
      this.#answers.observe(this.cards[at].answer.element);
    }
    this.#grid.style.setProperty("--lanes", `${Math.min(4, count)}`);
  }

  /** @param {Run} run */
  #patience(run) {
    return run.streaming ? 3 * LONGEST_REST : AT_REST;
  }

  /** After new tokens. @param {Run} run */
  #drawWhenRested(run) {
    clearTimeout(this.#drawing);
    const draw = () => {
      if (this.#zooming) return void (this.#drawing = setTimeout(draw, 100));
      const began = performance.now();
      for (const card of this.cards) card.drawMaps(this.#patience(run));
      if (run.streaming) this.memory.follow();
      else this.#drawRestSoon();
      this.#notBefore = began + Math.min(LONGEST_REST, REST * (performance.now() - began));
    };
    // A frame costs more than a sketch, so while text keeps coming the maps wait for a frame that it brings.
    const wait = run.streaming ? this.#notBefore - performance.now() : 0;
    if (wait > 0) this.#drawing = setTimeout(draw, wait + LONGEST_REST / 2);
    else draw();
  }

  #drawRestSoon = debounce(() => {
    this.#drawText();
    this.memory.follow();
  }, 120);

  /** The word that lights the text: the visitor's, or else the one that says most. */
  get focus() {
    const columns = this.cards.flatMap((card) => card.column ?? []);
    const { focus } = this.store.state;
    const column = columns.find(({ index }) => index === focus?.column);
    if (!focus || !column) return tellingWord(columns, this.frame.place);
    return { column, step: Math.max(0, Math.min(focus.step, column.lane.tokens.length - 1)) };
  }

  #drawText() {
    const { focus } = this;
    if (!focus) return;
    for (const card of this.cards) card.focus(focus.step, card.column === focus.column);
    this.text.draw(focus.column, focus.step, this.frame);
  }

  #fetchAttention() {
    const { layer, head } = this.frame.view;
    for (const card of this.cards) {
      const lane = card.column?.lane;
      if (!lane) continue;
      const redraw = () => {
        if (card.column?.lane !== lane) return;
        card.drawMaps(this.#patience(lane.run));
        this.store.update({ slices: this.store.state.slices + 1 });
        this.#drawRestSoon();
      };
      if (lane.slice && (lane.slice.layer !== layer || lane.slice.head !== head)) {
        lane.slice = null;
        redraw();
      }
      if (layer === null) continue;
      lane.slice ??= new AttentionSlice(lane, layer, head);
      lane.slice.catchUp(this.api, redraw);
    }
  }

  /** Follow a Plotly zoom in every lane, or show everything again.
   * @param {Record<string, number> | null} change @param {boolean} rowsToo */
  zoomTo(change, rowsToo) {
    /** @param {string} axis @returns {Span | null} */
    const read = (axis) => {
      const ends = [0, 1].map((end) => change?.[`${axis}.range[${end}]`] ?? NaN);
      if (ends.some(Number.isNaN)) return null;
      return [Math.max(0, Math.round(Math.min(...ends))), Math.round(Math.max(...ends)) + 1];
    };
    const { positions, steps } = change ? this.store.state.view : { positions: null, steps: null };
    const zoom = { positions: read("xaxis") ?? positions, steps: (rowsToo && read("yaxis")) || steps };
    setTimeout(() => this.store.look(zoom)); // Plotly is still finishing its own redraw
  }

  /** Zoom every map to a place in the context. @param {Place} place */
  showPlace({ start, stop }) {
    const last = Math.min(this.frame.positions, stop + AROUND_PLACE);
    this.store.update({ focus: null });
    this.store.look({ positions: [Math.max(0, start - AROUND_PLACE), last], steps: null });
    this.text.element.scrollIntoView({ block: "nearest" });
  }
}
