// One layer's attention, or one head's. It stays on the server, which sends the rows that the browser lacks.

export class Slice {
  heads = 0; // how many the server tells apart; 0 until it has answered
  gone = false; // the server no longer holds this run
  #busy = false;

  /** `fetchRows(run, layer, head, have)` gives {heads, rows} with each lane's rows after the `have` held, or null. */
  constructor(run, { layer, head }, fetchRows) {
    Object.assign(this, { run, layer, head, fetchRows, rows: run.lanes.map(() => []) });
  }

  /** Fetch rows up to the newest token, and call `arrived` after each answer. */
  async catchUp(arrived) {
    const { run, rows } = this;
    const lacking = (index) => run.lanes[index].tokens.length - rows[index].length;
    if (this.#busy || this.gone || !rows.some((_, index) => lacking(index) > 0)) return;
    this.#busy = true;
    const more = await this.fetchRows(run, this.layer, this.head, rows.map((own) => own.length)).catch(() => null);
    // The server may be a few tokens ahead of the text.
    more?.rows.forEach((fresh, index) => rows[index].push(...fresh.slice(0, lacking(index))));
    Object.assign(this, { gone: !more, heads: more?.heads ?? 0 });
    this.#busy = false;
    arrived();
    if (run.report && more?.rows.some((fresh) => fresh.length)) this.catchUp(arrived);
  }
}
