// One lane on the board: its strategy, its answer, the memory that it holds, and its two maps.

import { Heatmap } from "../charts/heatmap.js";
import { attentionFigure, attentionTip, cellOf, maskFigure, maskTip, maskTitle, rowLabels } from "../charts/maps.js";
import { drawPicture } from "../charts/picture.js";
import { button, fill, h, setText } from "../lib/dom.js";
import { mean } from "../lib/numbers.js";
import { longerAnswer } from "../runs/memory.js";
import { wordsFor } from "../runs/strip_cells.js";
import { Answer } from "./answer.js";
import { MemoryBar } from "./memory_bar.js";

export class Card {
  /** @type {Column | null} */
  column = null;
  #about = h("p", { class: "kv-hint kv-about" });
  #badge = h("p", { class: "kv-badge" });
  #count = h("b", { class: "kv-count" });
  #memory = new MemoryBar();
  #warning = h("p", { class: "kv-hint kv-warning" });
  #summary = h("p", { class: "kv-hint kv-summary" });
  #picture = h("div", { class: "kv-picture" });
  #maskTitle = h("h3");
  #layers = h("div", { class: "kv-labels kv-ends", "aria-hidden": "true" });
  #words = h("div", { class: "kv-labels", "aria-hidden": "true" });
  /** Over each map, for the lines that the board draws through all of them. */
  marks = [h("i", { class: "kv-marks" }), h("i", { class: "kv-marks" })];

  /** @param {import("./board.js").Board} board @param {number} index @param {HTMLElement} title */
  constructor(board, index, title) {
    const { store } = (this.board = board);
    /** @param {number} step */
    const choose = (step) => store.update({ focus: { column: index, step } });
    /** @param {"mask" | "attention"} kind @param {string} label */
    const map = (kind, label) => {
      const [figure, tip] = kind === "mask" ? [maskFigure, maskTip] : [attentionFigure, attentionTip];
      /** @param {any} event */
      const point = ({ points: [point], event }) => {
        if (!this.column) return;
        const { position, row } = cellOf(point);
        board.tip(tip(this.column, board.frame, point), event);
        store.update({ pointed: position });
        if (kind === "attention" && store.state.focus?.step !== row) choose(row);
      };
      const leave = () => {
        board.tip(null);
        store.update({ pointed: null });
      };
      return new Heatmap((box) => this.column && figure(this.column, board.frame, box), {
        attributes: { class: `kv-plot kv-${kind}`, "aria-label": label },
        events: {
          plotly_hover: point,
          plotly_click: point,
          plotly_unhover: leave,
          plotly_relayout: (change) => board.zoomTo(change, kind === "attention"),
          plotly_doubleclick: () => board.zoomTo(null, true),
        },
        drawn: () => kind === "attention" && this.#drawWords(),
      });
    };
    this.mask = map("mask", "What the cache keeps, by layer and position");
    this.attention = map("attention", "Attention, by the answer's token and position");
    this.answer = new Answer(choose);
    this.#words.addEventListener("pointerover", ({ target }) => {
      const { row } = /** @type {HTMLElement} */ (target).dataset;
      if (row) choose(+row);
    });
    const enlarge = button("Enlarge ⤢", () => store.update({ enlarged: index }), {
      class: "kv-enlarge",
      "aria-label": `Enlarge lane ${index + 1}`,
    });
    this.element = h(
      "section",
      { class: "kv-lane", id: `lane-${index}` },
      h("header", {}, title, this.#badge),
      this.#summary,
      h("div", { class: "kv-result kv-said" }, this.answer.element, this.#warning),
      this.#memory.element,
      h("div", { class: "kv-result kv-small" }, this.#about, this.#count),
      h(
        "div",
        { class: "kv-result kv-kept" },
        this.#picture,
        h("header", {}, this.#maskTitle, enlarge),
        h("div", { class: "kv-map" }, this.#layers, this.mask.element, this.marks[0]),
      ),
      h(
        "div",
        { class: "kv-result kv-looks" },
        h("h3", {}, "Where each word looked"),
        h("div", { class: "kv-map" }, this.#words, this.attention.element, this.marks[1]),
      ),
    );
  }

  /** Until it has run, a card only explains its strategy. @param {LaneSpec} spec */
  introduce(spec) {
    this.#put(null);
    this.answer.clear();
    fill(this.#badge);
    this.element.dataset.state = "empty";
    setText(this.#summary, this.board.store.settings.strategies[spec.strategy]?.summary ?? "");
  }

  /**
   * Text and numbers: cheap enough for every message. Returns what has changed for the maps, which are dearer.
   * @param {Column} column @param {boolean} stale @param {string} count how it has fared over all questions
   */
  write(column, stale, count) {
    const { lane, exact } = column;
    const change = changeBetween(this.column, column);
    this.#put(column);
    this.element.dataset.state = stale ? "stale" : exact ? "real" : "preview";
    setText(this.#summary, "");
    setText(this.#about, lane.start.about);
    setText(this.#count, stale ? "" : count);
    setText(this.#warning, `${lane.result?.details?.warning ?? ""} ${longerAnswer(column)}`.trim());
    setText(this.#maskTitle, maskTitle(column, this.board.frame));
    const [outcome, words] = stale ? ["none", "out of date"] : exact ? badgeOf(lane) : ["none", "preview"];
    this.#badge.dataset.outcome = outcome;
    setText(this.#badge, words);
    this.#memory.show(column);
    this.answer.show(lane);
    return change;
  }

  /** @param {Column | null} column */
  #put(column) {
    if (this.column?.lane !== column?.lane) this.column?.lane.putAway();
    this.column = column;
  }

  /** `patience` is the heatmaps'. @param {number} patience */
  drawMaps(patience, attentionToo = true) {
    this.mask.sketch(patience);
    if (attentionToo) this.attention.sketch(patience);
    const last = `${(this.column?.lane.run.prompt.layers.count ?? 1) - 1}`;
    if (this.#layers.lastChild?.textContent !== last) fill(this.#layers, h("span", {}, "layer 0"), h("span", {}, last));
  }

  #drawWords() {
    const labels = this.column ? rowLabels(this.column, this.board.frame, this.attention.box) : [];
    const focus = this.#words.querySelector(".kv-focus")?.getAttribute("data-row");
    fill(
      this.#words,
      labels.map(({ row, text }) => h("span", { "data-row": row, class: `${row}` === focus && "kv-focus" }, text)),
    );
  }

  /** @param {number} step the token that the text is lit by @param {boolean} chosen whether that is this lane's */
  focus(step, chosen) {
    this.element.classList.toggle("kv-chosen", chosen);
    this.answer.mark(chosen ? step : -1);
    const rows = /** @type {HTMLElement[]} */ ([...this.#words.children]);
    const row = chosen && rows.findLast((one) => +(one.dataset.row ?? 0) <= step);
    for (const one of rows) one.classList.toggle("kv-focus", one === row);
    if (this.column) drawPicture(this.#picture, this.column, step, this.board.frame);
  }

  dispose() {
    this.#put(null);
    this.mask.dispose();
    this.attention.dispose();
    this.element.remove();
  }
}

/** Where there is no answer to check, drift is what tells lanes apart. @param {Lane} lane */
function badgeOf({ judgement, result, run }) {
  if (!judgement) return ["none", run.streaming ? "writing…" : "unfinished"];
  const { outcome } = judgement;
  if (outcome === "unsure" && result?.kl && run.verdict?.caveat) return ["none", `drift ${mean(result.kl).toFixed(2)}`];
  const { mark, brief } = wordsFor(outcome, run.verdict);
  return [outcome, `${mark} ${brief}`.trim()];
}

/** @param {Column | null} before @param {Column} after */
function changeBetween(before, after) {
  if (before?.lane !== after.lane) return "lane";
  if (before.previewed !== after.previewed || before.exact !== after.exact) return "preview";
  return before.written !== after.written || before.streaming !== after.streaming ? "tokens" : null;
}
