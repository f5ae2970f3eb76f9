// One lane on the board: its answer, its figures and its maps.

import { Heatmap } from "../charts/heatmap.js";
import { MASK_KEYS, attentionFigure, attentionTip, maskFigure, maskTip } from "../charts/maps.js";
import { VIRIDIS } from "../charts/plot.js";
import { button, fill, h, setText } from "../lib/dom.js";
import { OUTCOMES } from "../runs/strips.js";
import { OUTSIDE, outgrowsWindow } from "../runs/windows.js";
import { amountOf, describeAmount } from "../runs/wording.js";
import { optionOf, sliderOf } from "../state/draft.js";
import { Answer } from "./answer.js";
import { drawContext } from "./context_text.js";
import { laneFigures, laneNotes } from "./lane_figures.js";
import { drawPicture } from "./picture.js";

export class Card {
  /** @type {Column | null} */
  column = null;
  #title = h("h2");
  #amount = h("span", { class: "kv-hint" });
  #badge = h("p", { class: "kv-badge" });
  #count = h("b", { class: "kv-count" });
  #mapsTitle = h("p", { class: "kv-maps-title", "aria-hidden": "true" });
  #figures = h("div", { class: "kv-figures" });
  #notes = h("div", { class: "kv-notes" });
  #picture = h("div", { class: "kv-picture" });
  #maskLegend = h("div", { class: "kv-legend" });
  #outsideKey = legendKey("var(--outside)", OUTSIDE);
  #about = h("p", { class: "kv-hint kv-about" });
  /** What the legend and the explanation were last written for. */
  #explained = "";
  context = h("p", {
    class: "kv-context",
    tabindex: 0,
    role: "group",
    "aria-label": "The context, shaded by what this lane keeps",
  });

  /** @param {import("./board.js").Board} board @param {number} index */
  constructor(board, index) {
    this.board = board;
    /** @param {typeof maskFigure | typeof attentionFigure} figure @param {typeof attentionTip} tip @param {string} kind @param {string} label */
    const map = (figure, tip, kind, label) => {
      /** @param {any} event */
      const showTip = ({ points, event }) => this.column && board.tip(tip(this.column, board.frame, points[0]), event);
      return new Heatmap((width) => this.column && figure(this.column, board.frame, width), {
        attributes: { class: `kv-plot kv-${kind}`, "aria-label": label },
        events: {
          plotly_hover: showTip,
          plotly_click: showTip,
          plotly_unhover: () => board.tip(null),
          plotly_relayout: (change) => board.zoomTo(change),
          plotly_doubleclick: () => board.zoomTo(null),
        },
      });
    };
    this.mask = map(maskFigure, maskTip, "mask", "What the cache keeps, by layer and position");
    this.attention = map(attentionFigure, attentionTip, "attention", "Attention, by new token and position");
    this.answer = new Answer((token) => this.column?.lane.run.prompt.picture && board.store.look({ token }));
    this.toggle = button("Maps", () => this.open(this.toggle.ariaExpanded !== "true"), {
      class: "kv-maps-toggle kv-link",
      "aria-expanded": "false",
    });
    const maps = h(
      "div",
      { class: "kv-maps kv-result" },
      this.#picture,
      this.mask.element,
      this.#maskLegend,
      h("h3", {}, "The text, paler where less of it is kept"),
      this.context,
      this.attention.element,
      attentionLegend(board.store.settings, this.#outsideKey),
    );
    const header = h("header", {}, this.#title, this.#amount);
    const outcome = h("div", { class: "kv-outcome kv-result" }, this.#badge, this.#count, this.toggle);
    const answer = h("div", { class: "kv-result" }, this.answer.element, this.#figures, this.#notes);
    // Two parts, so that a wide screen can put the follow-up box between all the answers and all the maps.
    this.upper = h("div", { class: "kv-lane-part" }, header, outcome, answer);
    this.lower = h("div", { class: "kv-lane-part kv-lower" }, this.#mapsTitle, maps, this.#about);
    this.element = h("section", { class: "kv-lane", id: `lane-${index}` }, this.upper, this.lower);
  }

  /** On a phone the maps are folded away, so that the answers stand together. @param {boolean} opened */
  open(opened) {
    this.toggle.ariaExpanded = `${opened}`;
    this.element.classList.toggle("kv-open", opened);
  }

  /** Before a run, a card only explains its strategy. @param {LaneSpec} spec */
  introduce(spec) {
    const { settings } = this.board.store;
    this.#put(null);
    this.answer.clear();
    for (const part of [this.#badge, this.#figures, this.#notes, this.#picture, this.context]) fill(part);
    this.element.dataset.state = "empty";
    setText(this.#title, settings.strategies[spec.strategy]?.title ?? spec.strategy);
    setText(this.#amount, describeAmount(spec, sliderOf(spec), settings));
    this.#explain(spec, null);
  }

  /**
   * Text and numbers: cheap enough for every message. Returns what has changed for the maps, which are dearer.
   * @param {Column} column @param {boolean} stale @param {string} count how it has fared over all questions
   */
  write(column, stale, count) {
    const { lane, exact, outcome } = column;
    const change = changeBetween(this.column, column);
    this.#put(column);
    this.element.dataset.state = stale ? "stale" : exact ? "real" : "preview";
    setText(this.#title, column.name);
    setText(this.#mapsTitle, column.name);
    setText(this.#count, stale ? "" : count);
    setText(this.#amount, amountOf(column, this.board.store.settings));
    const judged = exact && !stale ? outcome : null;
    const unjudged = stale ? "out of date" : !exact ? "preview" : lane.run.streaming ? "writing…" : "unfinished";
    this.#badge.dataset.outcome = judged ?? "none";
    setText(this.#badge, judged ? `${OUTCOMES[judged].mark} ${OUTCOMES[judged].words}`.trim() : unjudged);
    this.answer.show(lane);
    fill(this.#figures, laneFigures(column));
    fill(this.#notes, laneNotes(column));
    this.#explain(lane.start.spec, lane.run);
    return change;
  }

  /** @param {Column | null} column */
  #put(column) {
    if (this.column?.lane !== column?.lane) this.column?.lane.putAway();
    this.column = column;
  }

  /** @param {LaneSpec} spec @param {Run | null} run */
  #explain(spec, run) {
    const [marksAnswer, sliding, hybrid] = run
      ? [Boolean(this.board.frame.place), outgrowsWindow(run), !run.prompt.layers.allAttend]
      : [false, false, false];
    const strategy = this.board.store.settings.strategies[spec.strategy];
    const rolling = Boolean(optionOf(spec, strategy, "while_decoding"));
    const packed = Boolean(this.column?.lane.start.packed);
    if (this.#explained === (this.#explained = `${[spec.strategy, rolling, packed, marksAnswer, sliding, hybrid]}`))
      return;
    const paper =
      strategy?.paper.startsWith("https://") &&
      h("a", { href: strategy.paper, target: "_blank", rel: "noreferrer" }, "Paper");
    fill(
      this.#about,
      strategy?.summary,
      strategy?.evicts && (rolling ? " It goes on removing as it writes." : " It removes once."),
      " ",
      paper,
    );
    const occurs = { kept: true, pruned: true, later: rolling, packed, outside: sliding, unattended: hybrid };
    const keys = MASK_KEYS.filter(([key]) => occurs[key]);
    this.#outsideKey.hidden = !sliding;
    fill(
      this.#maskLegend,
      keys.map(([key, name]) => legendKey(`var(--${key})`, name)),
      marksAnswer && legendKey("var(--answer);height:4px", "answer"),
    );
  }

  /** `patience` is the heatmaps'. @param {number} patience */
  drawMaps(patience, attentionToo = true) {
    this.mask.sketch(patience);
    if (attentionToo) this.attention.sketch(patience, true);
    if (this.column) drawPicture(this.#picture, this.column, this.board.frame);
  }

  drawText() {
    if (this.column) drawContext(this.context, this.column, this.board.frame);
  }

  dispose() {
    this.#put(null);
    this.mask.dispose();
    this.attention.dispose();
    this.element.remove();
  }
}

/** @param {Column | null} before @param {Column} after */
function changeBetween(before, after) {
  if (before?.lane !== after.lane) return "lane";
  if (before.previewed !== after.previewed) return "preview";
  return before.written !== after.written || before.streaming !== after.streaming ? "tokens" : null;
}

/** @param {string} background @param {string} name */
const legendKey = (background, name) => h("span", {}, h("i", { style: `background:${background}` }), name);

/** @param {Settings} settings @param {HTMLElement} outsideKey */
function attentionLegend({ decades }, outsideKey) {
  const scale = h("i", { style: `background:linear-gradient(90deg,${VIRIDIS});width:48px` });
  const least = `${(100 * 10 ** -decades).toFixed(decades - 2)}% `;
  return h(
    "div",
    { class: "kv-legend kv-attention-legend" },
    legendKey("var(--pruned)", "removed"),
    outsideKey,
    h("span", {}, least, scale, "100% of attention"),
  );
}
