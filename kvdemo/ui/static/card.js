// One lane on the board: its answer, its figures and its maps.

import { fill, h, mean, percent, quoted, size } from "./dom.js";
import { Heatmap } from "./heatmap.js";
import { attentionFigure, attentionTip, maskFigure, maskTip } from "./maps.js";
import { drawContext, drawPicture } from "./prose.js";
import { evicts, optionOf } from "./run.js";

const FULL_TINT = 3; // nats of drift

/** How much a requested lane removes, in a few words. */
export function setting(spec, strategy, ratio = spec.ratio) {
  const bits = optionOf(spec, strategy, "bits");
  const amount = spec.budget ? `${spec.budget} per head` : `${+(100 * ratio).toFixed(1)}% removed`;
  return [spec.options.profile && "budget file", evicts(spec, strategy) && amount, bits && `${bits} bits`].filter(Boolean).join(" · ");
}

export class Card {
  lane = null;
  #written = 0;

  constructor(board, index) {
    this.board = board;
    const tip = (lines) => (event) => board.tip(lines(event.points[0]), event.event);
    const events = (lines) => ({
      plotly_hover: tip(lines),
      plotly_click: tip(lines),
      plotly_unhover: () => board.tip(null),
      plotly_relayout: (change) => board.zoomTo(change),
      plotly_doubleclick: () => board.zoomTo(null),
    });
    this.mask = new Heatmap((width) => this.lane && maskFigure(this.lane, board.view, width), {
      class: "kv-plot kv-mask", "aria-label": "Pruned-token mask, by layer and position",
      events: events((point) => maskTip(this.lane, board.view, point)),
    });
    this.attention = new Heatmap((width) => this.lane && attentionFigure(this.lane, board.view, board.rowsOf(this.lane), width), {
      class: "kv-plot kv-attention", "aria-label": "Attention, by new token and position",
      events: events((point) => attentionTip(this.lane, point)),
    });
    this.head = h("header");
    this.answer = h("p");
    this.scroller = h("div", { class: "kv-answer", tabindex: 0, role: "group", "aria-label": "Answer" }, this.answer);
    this.answer.addEventListener("pointerover", ({ target }) => target.dataset.step && board.pickToken(+target.dataset.step));
    this.figures = h("div", { class: "kv-figures" });
    this.picture = h("div", { class: "kv-picture" });
    this.context = h("p", { class: "kv-context", tabindex: 0, "aria-label": "The context, shaded by what this lane keeps" });
    this.about = h("p", { class: "kv-hint kv-about" });
    this.results = h("div", {}, this.scroller, this.figures, this.picture, this.mask.element, this.attention.element, this.context);
    this.element = h("section", { class: "kv-lane", id: `lane-${index}` }, this.head, this.results, this.about);
  }

  /** Before a run, a card only explains its strategy. */
  introduce(spec, strategy) {
    this.lane = null;
    this.results.hidden = true;
    this.element.classList.remove("kv-previewing");
    this.#title(spec, strategy, spec.ratio);
    const paper = strategy.paper?.startsWith("https://") && h("a", { href: strategy.paper, target: "_blank", rel: "noreferrer" }, "Paper");
    const when = optionOf(spec, strategy, "while_decoding") ? " It goes on pruning as it writes." : " It prunes once.";
    fill(this.about, strategy.summary, strategy.evicts && when, " ", paper);
  }

  show(lane) {
    this.introduce(lane.spec, lane.strategy);
    this.lane = lane;
    this.results.hidden = false;
    this.#written = 0;
    fill(this.answer, h("span", { class: "kv-prefix" }, lane.run.request.answer_prefix));
  }

  #title(spec, strategy, ratio) {
    const texts = [strategy.title, setting(spec, strategy, ratio)];
    if (this.head.textContent !== texts.join("")) fill(this.head, h("h2", {}, texts[0]), h("span", { class: "kv-hint" }, texts[1]));
  }

  /** Text and numbers: cheap enough for every message. */
  write() {
    const { lane, answer } = this;
    for (; this.#written < lane.tokens.length; this.#written++) {
      const ratio = lane.run.changes.get(this.#written);
      if (ratio !== undefined && lane.movable) answer.append(h("span", { class: "kv-change", title: "The ratio changed here" }, `→${percent(ratio)}`));
      answer.append(tokenSpan(lane.tokens[this.#written], this.#written));
    }
    this.scroller.classList.toggle("kv-following", !lane.run.report);
    this.element.classList.toggle("kv-previewing", lane.previewed !== null);
    this.#title(lane.spec, lane.strategy, lane.previewed === null ? lane.ratio : lane.previewed / 100);
    fill(this.figures, figures(lane));
  }

  drawProse(found) {
    drawContext(this.context, this.lane, this.board.view, found);
  }

  drawPicture() {
    drawPicture(this.picture, this.lane, this.board.view, this.board.rowsOf(this.lane));
  }

  dispose() {
    this.mask.dispose();
    this.attention.dispose();
    this.element.remove();
  }
}

function tokenSpan({ text, label, logprob, kl, departs }, step) {
  const notes = [`Token ${step + 1}, ${quoted(label)}: probability ${percent(Math.exp(logprob), 1)}`, kl !== null && `drift ${kl.toFixed(3)}`, departs && "the full cache would choose another"];
  const tint = 0.6 * Math.sqrt(Math.min(1, Math.max(0, kl) / FULL_TINT));
  const style = tint > 0.03 && `background:rgb(230 159 0/${tint.toFixed(2)})`;
  return h("span", { class: departs && "kv-departs", style, title: notes.filter(Boolean).join(", "), "data-step": step }, text);
}

function figures(lane) {
  const { bytes, achieved } = lane.mask;
  const { tokens, run } = lane;
  const share = bytes / run.full_cache_bytes;
  const now = lane.previewed === null && lane.missing / (run.rows * lane.seen);
  const removed = `${percent(achieved, 1)} removed` + (now !== false && Math.abs(now - achieved) > 0.0005 ? ` at first, ${percent(now, 1)} now` : "");
  const departure = tokens.findIndex((token) => token.departs);
  const measured = tokens.length > 0 && tokens[0].kl !== null;
  const compared = measured || run.lanes.some((other) => other.spec.strategy === "full");
  const quality = lane.previewed !== null ? [`Preview. The answer is from ${percent(lane.ratio)}.`] : [
    measured && h("span", { title: "KL from the full cache, in nats per token" }, `drift ${mean(tokens.map((token) => token.kl)).toFixed(3)}`),
    measured && h("span", { title: "The share of the full cache's attention that falls on what this lane dropped" }, `attention lost ${percent(mean(tokens.map((token) => token.lost)))}`),
    departure >= 0 ? h("b", {}, `departs at token ${departure + 1}`) : compared && tokens.length > 0 && lane.spec.strategy !== "full" && h("span", {}, "same as full"),
  ];
  return [
    h("div", {}, h("b", { class: "kv-bytes" }, bytes === undefined ? "…" : size(bytes)), h("span", { class: "kv-removed" }, removed)),
    h("div", { class: "kv-bar", title: share > 0 && share < Infinity && `${percent(share)} of the full cache's bytes` }, h("i", { style: `width:${Math.min(100, 100 * share || 0)}%` })),
    h("div", { class: "kv-quality" }, quality),
  ];
}
