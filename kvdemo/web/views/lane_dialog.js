// One lane, enlarged: its reply and its figures, attention with words on both axes, and the heads that matter.

import { closeUpFigure, headsFigure, wordsAbove } from "../charts/close_up.js";
import { attentionTip, MOST_ERROR, cellOf, maskFigure, maskKinds, maskTip, maskTitle } from "../charts/maps.js";
import { Plot } from "../charts/plot.js";
import { button, fill, h, row, setText } from "../lib/dom.js";
import { percent, sizeShare } from "../lib/format.js";
import { mean, range } from "../lib/numbers.js";
import { attentionOf } from "../runs/attention.js";
import { busiestStretch } from "../runs/focus.js";
import { tally } from "../runs/masks.js";
import { memorySentences, partNames } from "../runs/memory.js";
import { resultsAndInputs } from "../state/derived.js";
import { Answer } from "./answer.js";

const WORD = 15; // pixels for each word along the text
const ROWS_IN_SIGHT = 24;
const REST = 10; // while a lane writes, drawing it takes at most one part in this many

/** @param {import("./board.js").Board} board */
export function laneDialog(board) {
  const { store } = board;
  const column = () => board.cards[store.state.enlarged ?? -1]?.column ?? null;
  /** The middle of the close-up, once the visitor has moved it. @type {number | null} */
  let centre = null;
  /** @type {{lane: Lane, scores: number[][] | null} | null} */
  let heads = null;
  const [title, facts, scope, headsTitle, keptTitle] = [h("h2"), h("div"), h("h3"), h("h3"), h("h3")];
  const errorTitle = h("h3", {}, `Rounding error, to ${percent(MOST_ERROR)} of an entry's length`);
  const reply = new Answer((step) => store.update({ focus: { column: store.state.enlarged ?? 0, step } }));
  reply.element.className = "kv-reply";
  let notBefore = 0;
  const strongest = h("div", { class: "kv-row", id: "strongest-heads" });

  /** @param {Column} shown @returns {Span} */
  function stretch({ lane }) {
    const width = Math.min(lane.seen, Math.max(12, Math.floor((closeUp.box.width - 90) / WORD)));
    const { rows } = attentionOf(lane, board.frame.view, store.settings);
    centre ??= board.frame.place?.start ?? (rows.length ? busiestStretch(rows, lane.run.context, width / 2) : 0);
    const first = Math.max(0, Math.min(lane.seen - width, Math.round(centre - width / 2)));
    return [first, first + width];
  }
  /** @param {number} to */
  function moveTo(to) {
    [centre, notBefore] = [to, 0];
    draw();
  }
  /** @param {typeof maskTip} tip @param {(point: any) => void} click */
  const events = (tip, click) => ({
    plotly_hover: (/** @type {any} */ { points: [point], event }) => {
      const shown = column();
      if (shown) board.tip(tip(shown, board.frame, point), event);
    },
    plotly_unhover: () => board.tip(null),
    plotly_click: (/** @type {any} */ { points: [point] }) => click(point),
  });
  /** @param {(shown: Column, box: Box) => Figure | null} figure @param {string} id @param {Record<string, any>} on */
  const plot = (figure, id, on) =>
    new Plot((box) => (column() ? figure(/** @type {Column} */ (column()), box) : null), {
      events: on,
      attributes: { id },
    });

  /** @type {Plot} */
  const closeUp = plot(
    (shown) => closeUpFigure(shown, board.frame, stretch(shown)),
    "close-up",
    events(attentionTip, (point) => store.update({ focus: { column: store.state.enlarged ?? 0, step: point.y } })),
  );
  const words = plot(
    (shown) => {
      const figure = closeUpFigure(shown, board.frame, stretch(shown));
      return figure && wordsAbove(figure);
    },
    "close-up-words",
    {},
  );
  const [mask, errors] = ["close-up-mask", "close-up-errors"].map((id, at) =>
    plot(
      (shown, box) => {
        const frame = { ...board.frame, view: { ...board.frame.view, positions: null } };
        const { data, layout } = maskFigure(shown, frame, box, maskKinds(shown)[at]);
        const [x0, x1] = stretch(shown);
        const shapes = [{ type: "rect", x0: x0 - 0.5, x1: x1 - 0.5, yref: "paper", y0: 0, y1: 1, line: { width: 2 } }];
        return { data, layout: { ...layout, shapes, dragmode: false } };
      },
      id,
      events(maskTip, (point) => moveTo(cellOf(point).position)),
    ),
  );
  const overview = plot(
    (shown) => headsFigure(shown, heads?.scores ?? keptByHead(shown), !heads?.scores, board.frame),
    "heads",
    { plotly_click: (/** @type {any} */ { points: [{ x, y }] }) => chooseHead(x, y) },
  );

  /** @param {number} layer @param {number} head */
  function chooseHead(layer, head) {
    const apart = !heads?.scores || heads.scores[0].length > 1;
    store.look({ layer, head: apart ? head : null, mean: false });
  }

  /** @param {Lane} lane */
  async function fetchHeads(lane) {
    const mine = (heads = { lane, scores: /** @type {number[][] | null} */ (null) });
    const { id } = lane.run.start;
    mine.scores = (id && (await board.api?.heads(id, lane.index, lane.run.context).catch(() => null))) || null;
    if (heads === mine) draw();
  }

  function draw() {
    const shown = column();
    if (!shown) return close();
    const { lane } = shown;
    if (!element.open) element.showModal();
    if (heads?.lane !== lane && !lane.run.streaming) fetchHeads(lane);
    setText(title, shown.name);
    reply.show(lane);
    reply.element.classList.toggle("kv-stale", !shown.exact);
    errorTitle.hidden = errors.element.hidden = maskKinds(shown).length < 2;
    words.element.hidden = lane.tokens.length <= ROWS_IN_SIGHT;
    fill(facts, factsOf(shown, store.settings));
    setText(scope, `Where each word looked: ${attentionOf(lane, board.frame.view, store.settings).scope}`);
    setText(keptTitle, `${maskTitle(shown, board.frame)}. Click to look elsewhere.`);
    setText(headsTitle, heads?.scores ? "How hard each head looks into the text" : "How much each head keeps");
    const { attending } = lane.run.prompt.layers;
    const ranked = (heads?.scores ?? [])
      .flatMap((scores, at) => scores.map((score, head) => ({ layer: attending[at], head, score })))
      .sort((one, other) => other.score - one.score);
    const { view } = board.frame;
    const focused = document.activeElement?.id;
    fill(
      strongest,
      button("All heads", () => store.look({ layer: null, head: null }), {
        id: "all-heads",
        "aria-pressed": `${view.layer === null}`,
      }),
      ranked
        .slice(0, 3)
        .map(({ layer, head }, at) =>
          button(
            `Layer ${layer}${heads?.scores?.[0][1] === undefined ? "" : `, head ${head}`}`,
            () => chooseHead(layer, head),
            { id: `strong-head-${at}`, "aria-pressed": `${view.layer === layer && (view.head ?? head) === head}` },
          ),
        ),
    );
    if (focused) document.getElementById(focused)?.focus();
    const began = performance.now();
    if (lane.run.streaming && began < notBefore) return;
    for (const one of [closeUp, words, mask, errors, overview]) if (!one.element.hidden) one.draw();
    notBefore = began + REST * (performance.now() - began);
  }

  /** @param {number} direction */
  const step = (direction) => () => {
    const [first, stop] = stretch(/** @type {Column} */ (column()));
    moveTo((first + stop) / 2 + (direction * (stop - first)) / 2);
  };
  /** @type {HTMLDialogElement} */
  const element = h(
    "dialog",
    { id: "lane-dialog", class: "kv-dialog", onclick: ({ target }) => target === element && close() },
    h("header", {}, title, button("Close", close, { id: "close-lane" })),
    h(
      "div",
      { class: "kv-close-up" },
      h(
        "div",
        {},
        reply.element,
        row(
          scope,
          button("←", step(-1), { "aria-label": "Earlier in the text" }),
          button("→", step(1), { "aria-label": "Later in the text" }),
        ),
        words.element,
        closeUp.element,
      ),
      h("div", {}, headsTitle, overview.element, strongest, keptTitle, mask.element, errorTitle, errors.element, facts),
    ),
  );
  function close() {
    centre = null;
    element.close();
    store.update({ enlarged: null });
  }
  element.addEventListener("cancel", close);
  // After the board's own update, which gives the cards their columns.
  store.watch(
    (state) => [...resultsAndInputs(state), state.view, state.enlarged, state.slices],
    ({ enlarged }) => enlarged !== null && queueMicrotask(draw),
  );
  store.watch(
    ({ focus, enlarged }) => [focus, enlarged],
    ({ focus, enlarged }) => reply.mark(focus && focus.column === enlarged ? focus.step : -1),
  );
  return element;
}

/** [layer, head], of the layers with attention. @param {Column} column */
function keptByHead({ mask, lane }) {
  const { layers } = lane.run.prompt;
  return layers.attending.map((layer) =>
    range(layers.mostHeads).map((head) => {
      const { all, now } = tally(mask, layers.rowsOf(layer, head), 0, mask.context);
      return now / all;
    }),
  );
}

/** @param {Column} column @param {Settings} settings */
function factsOf(column, { strategies }) {
  const { lane, mask, size, exact } = column;
  const { result, judgement, start, tokens } = lane;
  const strategy = strategies[start.spec.strategy];
  const departure = tokens.findIndex((token) => token.departs);
  const figures = [
    size !== null && [`Size of the ${partNames(lane.run.prompt.request).text}`, sizeShare(size)],
    ["Entries removed", percent(mask.removed, 1)],
    start.bits && ["Stored in", start.bits],
    exact && result?.kl && ["Drift", mean(result.kl).toFixed(3)],
    exact && result?.attention_lost && ["Attention lost", percent(mean(result.attention_lost))],
    exact && departure >= 0 && ["Departs at token", `${departure + 1}`],
  ];
  const paper = strategy?.paper.startsWith("https://") && strategy.paper;
  return [
    h(
      "dl",
      { id: "lane-figures" },
      figures.flatMap((pair) => (pair ? [h("dt", {}, pair[0]), h("dd", {}, pair[1])] : [])),
    ),
    h("p", { id: "lane-memory" }, memorySentences(column)),
    h("p", {}, strategy?.summary, " ", paper && h("a", { href: paper, target: "_blank", rel: "noreferrer" }, "Paper")),
    exact && typeof result?.details?.choice === "string" && h("p", { id: "lane-choice" }, result.details.choice),
    judgement?.serving && h("p", { id: "lane-serving" }, judgement.serving.text),
  ];
}
