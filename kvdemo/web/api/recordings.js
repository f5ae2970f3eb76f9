// The recorded examples: kvdemo/server/recordings.py. A recording's single heads are in a file of their own.

import { withRepeats } from "../lib/repeats.js";

/** For one ratio: each lane's overview, and by "layer.head" each lane's rows of a head that an overview points to.
 * @typedef {{overviews: number[][][], rows: Record<string, string[]>}} RecordedHeads */

export class Recordings {
  /** @type {Map<string, Promise<string>>} */
  #texts = new Map();
  /** @type {Map<string, Record<string, RecordedHeads>>} */
  #heads = new Map();
  /** By a run's id. @type {Map<string, {name: string, start: StartMessage}>} */
  #runs = new Map();

  /** @param {(name: string) => Promise<string>} fetchText */
  constructor(fetchText) {
    this.fetchText = fetchText;
  }

  /** Each file is fetched once, unless that fails. @param {string} name */
  text(name) {
    const text = this.#texts.get(name) ?? this.fetchText(`recordings/${name}.json`);
    this.#texts.set(name, text);
    text.catch(() => this.#texts.delete(name));
    return text;
  }

  /** New objects each time, since a comparison changes those that it receives.
   * @param {string} name @returns {Promise<ComparisonMessage[]>} */
  async messages(name) {
    /** @type {ComparisonMessage[]} */
    const messages = withRepeats(await this.text(name));
    for (const message of messages) {
      const start = message.type === "slider_run" ? message.messages[0] : message;
      if (start.type === "start") this.#runs.set((start.id = `${name} ${start.ratio}`), { name, start });
    }
    return messages;
  }

  /** @param {string} run its id */
  has(run) {
    return this.#runs.has(run);
  }

  /** @param {string} run @param {number} lane */
  async overview(run, lane) {
    return (await this.#headsOf(run)).overviews[lane];
  }

  /** As `Api.attention` answers. Null for a head that the recording lacks.
   * @param {{run: string, lane: number, layer: number, head: number | null, have: number}} wanted */
  async attention({ run, lane, layer, head, have }) {
    const { overviews, rows } = await this.#headsOf(run);
    const packed = rows[`${layer}.${head}`]?.[lane];
    return packed ? { heads: overviews[lane][layer].length, rows: have ? "" : packed } : null;
  }

  /** @param {string} run */
  async #headsOf(run) {
    const { name, start } = /** @type {{name: string, start: StartMessage}} */ (this.#runs.get(run));
    const text = await this.text(`${name}.heads`);
    const heads = this.#heads.get(name) ?? withRepeats(text);
    this.#heads.set(name, heads);
    return /** @type {RecordedHeads} */ (heads[`${start.ratio}`]);
  }
}
