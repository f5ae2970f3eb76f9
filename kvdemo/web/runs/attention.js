// A lane's attention. Single layers and heads stay on the server, which sends the rows that the page lacks.

import { splitRows } from "../lib/bytes.js";

const NO_LAYERS = "This run keeps no single layers, so attention is over all of them.";
const FEW_HEADS =
  "A recording keeps only the heads that Enlarge points to, so attention is over all layers. Generate gets the rest.";

export class AttentionSlice {
  /** @type {Uint8Array[]} */
  rows = [];
  /** How many heads the server tells apart; 0 until it has answered. */
  heads = 0;
  /** The server does not hold this run. */
  gone = false;
  #busy = false;

  /** @param {Lane} lane @param {number} layer @param {number | null} head */
  constructor(lane, layer, head) {
    this.lane = lane;
    this.layer = layer;
    this.head = head;
  }

  /** Fetch rows up to the newest token, and call `arrived` after each answer.
   * @param {Api | null} api @param {() => void} arrived */
  async catchUp(api, arrived) {
    const { lane, head, rows } = this;
    const layer = lane.run.prompt.layers.attending.indexOf(this.layer); // as the server numbers them
    if (this.#busy || this.gone || rows.length >= lane.tokens.length) return;
    this.#busy = true;
    const run = lane.run.start.id;
    const more = await (run &&
      api?.attention({ run, lane: lane.index, layer, head, have: rows.length }).catch(() => null));
    // The server may be a few tokens ahead of the text.
    if (more)
      rows.push(
        ...splitRows(Uint8Array.fromBase64(more.rows), lane.run.start.end).slice(0, lane.tokens.length - rows.length),
      );
    this.gone = !more;
    this.heads = more ? more.heads : 0;
    this.#busy = false;
    arrived();
    if (more && more.rows && !lane.run.streaming) this.catchUp(api, arrived);
  }
}

/** The rows to draw for a lane, what they are, and a `shortfall` if that is not what the view asks for.
 * @param {Lane} lane @param {MapView} view @param {Settings} settings */
export function attentionOf(lane, view, { decades }) {
  const { slice, tokens, run } = lane;
  /** @param {number} code */
  const linear = (code) => Math.max(0, code - 1) / 254;
  if (slice?.heads) {
    const apart = slice.heads > 1 || run.prompt.layer_heads[slice.layer] === 1;
    const scope =
      slice.head !== null && apart
        ? `layer ${slice.layer}, head ${slice.head}`
        : `layer ${slice.layer}'s strongest head`;
    const shortfall =
      slice.head !== null && !apart ? "This run is too long to keep single heads, so attention is the layer's." : "";
    return { rows: slice.rows, layer: slice.layer, weightOf: linear, logarithmic: false, scope, shortfall };
  }
  const lacking = slice?.gone ? (run.origin === "recorded" ? FEW_HEADS : NO_LAYERS) : "";
  if (!view.mean && tokens[0]?.peak !== null) {
    const scope = "the strongest head";
    return { rows: lane.rows("peak"), layer: null, weightOf: linear, logarithmic: false, scope, shortfall: lacking };
  }
  const rows = lane.rows("attention");
  const only = view.mean ? "" : "This report holds only the mean attention.";
  return {
    rows,
    layer: null,
    weightOf: (/** @type {number} */ code) => (code ? 10 ** (((code - 255) * decades) / 254) : 0),
    logarithmic: true,
    scope: "the mean of all heads",
    shortfall: rows.length || !tokens.length ? only || lacking : "This report holds no attention.",
  };
}
