// The lanes side by side, with the layer, head and zoom that they share.

import { caption, cost, legend, tooltip } from "./captions.js";
import { Card, setting } from "./card.js";
import { Status, button, debounce, field, fill, h, hint, numberInput, range, row, setChoices, size } from "./dom.js";
import { sheet } from "./maps.js";
import { onTheme } from "./plot.js";
import { findAnswer } from "./prose.js";
import { Slice } from "./slice.js";

const REST = 40; // while streaming, drawing takes at most one part in this many: the model may share the CPU
const LONGEST_REST = 1000; // milliseconds

export class Board {
  run = null;
  cards = [];
  view = { layer: null, head: null, positions: null, steps: null, token: null };
  status = new Status("status");
  #slice = null; // attention for the chosen layer and head
  #scheduled = false;
  #notBefore = 0;
  #dragging = false;

  /** `fetchRows` is a Slice's. */
  constructor(element, fetchRows = async () => null) {
    this.fetchRows = fetchRows;
    const choose = (name) => ({ target }) => this.#look({ [name]: target.value === "" ? null : +target.value });
    this.layer = h("select", { id: "layer", onchange: choose("layer") });
    this.head = h("select", { id: "head", onchange: choose("head") });
    this.ends = ["from", "to"].map((id) => numberInput("", { id: `zoom-${id}`, min: 0, onchange: () => this.#typeZoom() }));
    this.token = h("input", { type: "range", id: "token", min: 1, oninput: () => this.pickToken(this.token.value - 1) });
    this.tokenField = field("New token", this.token);
    this.legend = h("div", { class: "kv-legend" });
    this.caption = hint();
    this.cost = h("p", { class: "kv-hint", id: "cost" });
    const controls = row(
      field("Layer", this.layer), field("KV head", this.head), field("Positions", this.ends[0]), field("to", this.ends[1]),
      button("Show all", () => this.zoomTo(null), { id: "zoom-reset" }), this.tokenField,
    );
    this.tools = h("div", { hidden: true }, controls, this.caption, this.cost);
    this.grid = h("div", { class: "kv-lanes" });
    this.tip = tooltip();
    fill(element, row(this.status.element, this.legend), this.grid, this.tools);
    // A redraw would take the zoom box out from under the pointer.
    this.grid.addEventListener("pointerdown", ({ target }) => (this.#dragging = Boolean(target.closest(".kv-plot"))));
    for (const name of ["pointerup", "pointercancel"]) addEventListener(name, () => (this.#dragging = false), true);
    onTheme(() => this.run && fill(this.legend, legend(this.run)));
  }

  #resize(count) {
    while (this.cards.length > count) this.cards.pop().dispose();
    while (this.cards.length < count) this.cards.push(new Card(this, this.cards.length));
    this.cards.forEach((card) => card.element.isConnected || this.grid.append(card.element));
    this.grid.style.setProperty("--lanes", Math.min(4, count));
  }

  introduce(specs, strategies) {
    this.run = null;
    this.tools.hidden = true;
    fill(this.legend);
    this.#resize(specs.length);
    specs.forEach((spec, index) => this.cards[index].introduce(spec, strategies[spec.strategy]));
  }

  show(run) {
    const same = (name) => this.run?.[name] === run[name];
    if (!same("context")) this.view.positions = null;
    if (!same("layers") || !same("heads")) Object.assign(this.view, { layer: null, head: null });
    Object.assign(this.view, { steps: null, token: null });
    this.run = run;
    this.#slice = null;
    const all = (count) => [["", "all"], ...range(count).map((at) => [at, `${at}`])];
    setChoices(this.layer, all(run.layers), this.view.layer ?? "");
    setChoices(this.head, all(run.heads), this.view.head ?? "");
    this.tools.hidden = false;
    this.tokenField.hidden = !run.picture;
    this.#resize(run.lanes.length);
    run.lanes.forEach((lane, index) => this.cards[index].show(lane));
    fill(this.legend, legend(run));
    this.#drawProse();
    this.#notBefore = 0;
    this.update();
  }

  /** After new tokens: write them now, and draw the maps when the browser has rested. */
  update() {
    this.cards.forEach((card) => card.write());
    if (this.run.report) this.#drawProse();
    clearTimeout(this.#scheduled);
    const draw = () => {
      this.#scheduled = this.#dragging && setTimeout(draw, 100);
      if (this.#dragging || !this.run) return;
      const began = performance.now();
      this.#draw();
      this.#notBefore = began + Math.min(LONGEST_REST, REST * (performance.now() - began));
    };
    // A frame costs more than a sketch, so while text keeps coming the maps wait for a frame that it brings.
    const wait = this.run.report ? 0 : this.#notBefore - performance.now();
    if (wait > 0) this.#scheduled = setTimeout(draw, wait + LONGEST_REST / 2);
    else draw();
  }

  /** Repaint masks and bytes for the slider's percent, at once. Returns whether any lane is a preview. */
  preview(percent) {
    if (!this.run) return false;
    const before = this.run.lanes.map((lane) => lane.previewed);
    const previewing = this.run.previewAt(percent);
    for (const card of this.cards.filter((card, index) => card.lane.previewed !== before[index])) {
      card.write();
      card.mask.sketch(this.#patience);
      card.drawPicture();
      this.#drawProse();
    }
    return previewing;
  }

  get #patience() {
    return this.run.report ? undefined : 3 * LONGEST_REST;
  }

  #draw() {
    for (const card of this.cards) {
      card.mask.sketch(this.#patience);
      card.attention.sketch(this.#patience);
      card.drawPicture();
    }
    const [first, stop] = this.view.positions ?? [0, this.run.extent.positions];
    [first, stop - 1].forEach((value, at) => document.activeElement === this.ends[at] || (this.ends[at].value = value));
    this.token.max = this.run.steps;
    this.token.value = (this.view.token ?? (this.run.report ? 0 : this.run.steps - 1)) + 1;
    this.#describe();
    this.#fetch();
  }

  #drawProse = debounce(() => {
    const found = this.run?.report && findAnswer(this.run);
    if (this.run) this.cards.forEach((card) => card.drawProse(found));
  }, 120);

  #look(changes) {
    Object.assign(this.view, changes);
    if ("layer" in changes || "head" in changes) this.#slice = null;
    this.#draw();
    this.#drawProse();
  }

  /** Follow a Plotly zoom in every lane, or show everything again. */
  zoomTo(change) {
    const read = (axis, offset) => {
      const ends = [0, 1].map((end) => change[`${axis}.range[${end}]`] - offset);
      return ends.some(Number.isNaN) ? null : [Math.max(0, Math.round(Math.min(...ends))), Math.round(Math.max(...ends)) + 1];
    };
    const { positions, steps } = this.view;
    // Plotly is still finishing its own redraw.
    setTimeout(() => this.#look(change ? { positions: read("xaxis", 0) ?? positions, steps: read("yaxis", 1) ?? steps } : { positions: null, steps: null }));
  }

  #typeZoom() {
    const [first, last] = this.ends.map((input) => Math.min(this.run.end - 1, Math.max(0, Math.round(input.value))));
    this.#look({ positions: [first, Math.max(first, last) + 1] });
  }

  pickToken(step) {
    if (!this.run?.picture) return;
    this.view.token = step;
    this.token.value = step + 1;
    this.cards.forEach((card) => card.drawPicture());
  }

  rowsOf(lane) {
    return this.#slice?.heads ? this.#slice.rows[this.run.lanes.indexOf(lane)] : lane.tokens.map((token) => token.attention);
  }

  #fetch() {
    if (this.view.layer === null) return;
    const slice = (this.#slice ??= new Slice(this.run, this.view, this.fetchRows));
    slice.catchUp(() => {
      if (slice !== this.#slice || slice.run !== this.run) return;
      this.cards.forEach((card) => (card.attention.sketch(this.#patience), card.drawPicture()));
      this.#describe();
    });
  }

  #describe() {
    this.caption.textContent = caption(this.run, this.#slice);
    this.cost.textContent = cost(this.run);
  }

  sheet() {
    const titleOf = (lane) => {
      const ratio = lane.previewed === null ? lane.ratio : lane.previewed / 100;
      return [lane.strategy.title, setting(lane.spec, lane.strategy, ratio), size(lane.mask.bytes ?? 0)].filter(Boolean).join(" · ");
    };
    return sheet(this.run, this.view, (lane) => (lane.previewed === null ? this.rowsOf(lane) : []), titleOf);
  }
}
