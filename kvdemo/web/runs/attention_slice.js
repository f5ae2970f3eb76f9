// A lane's attention in one layer, or in one head. It stays on the server, which sends the rows that the page lacks.

import { splitRows, unpack } from "../lib/bytes.js";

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
    const run = lane.run.id;
    const more = await (run &&
      api?.attention({ run, lane: lane.index, layer, head, have: rows.length }).catch(() => null));
    // The server may be a few tokens ahead of the text.
    if (more) rows.push(...splitRows(unpack(more.rows), lane.run.end).slice(0, lane.tokens.length - rows.length));
    this.gone = !more;
    this.heads = more ? more.heads : 0;
    this.#busy = false;
    arrived();
    if (more && more.rows && !lane.run.streaming) this.catchUp(api, arrived);
  }
}

/** The rows to draw for a lane, and what they are. @param {Lane} lane */
export function attentionOf({ slice, tokens, run }) {
  if (!slice?.heads) return { rows: tokens.map((token) => token.attention), layer: null, scope: "all layers" };
  const oneHead = slice.head !== null && (slice.heads > 1 || run.prompt.layer_heads[slice.layer] === 1);
  return {
    rows: slice.rows,
    layer: slice.layer,
    scope: `layer ${slice.layer}${oneHead ? `, head ${slice.head}` : ""}`,
  };
}
