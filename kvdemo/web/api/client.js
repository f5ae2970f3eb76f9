// The page's calls to kvdemo/server/page/calls.py, and the tasks that it starts.

import { through } from "../lib/bytes.js";
import { Feed } from "./feed.js";
import { Recordings } from "./recordings.js";

const LOST = "The server cannot be reached. What you typed is safe: check the connection, then try again.";

/** Gradio, or the static site, which has its own way to a file's `text`.
 * @typedef {{call(data: object): Promise<string>, submit(order: object): void, text?(name: string): Promise<string>}} Source */

export class Api {
  #secret = crypto.getRandomValues(new Uint8Array(18)).toBase64();
  #tasks = 0;
  /** @type {Record<string, Promise<any>>} */
  #uploads = {};
  recordings = new Recordings((name) => this.text(name));

  /** @param {Source} source @param {number} maxFileBytes */
  constructor(source, maxFileBytes) {
    this.source = source;
    this.maxFileBytes = maxFileBytes;
  }

  /** @param {string} name @param {object} given @returns {Promise<any>} */
  async call(name, given) {
    let reply;
    try {
      reply = JSON.parse(await this.source.call({ name, arguments: given }));
    } catch {
      throw new Error(LOST);
    }
    if (reply.error) throw new Error(reply.error);
    return reply.result;
  }

  /** @param {string} kind @param {File} file @returns {Promise<{content: any, warnings: string[]}>} */
  async upload(kind, file) {
    if (file.size > this.maxFileBytes) {
      throw new Error(`${file.name} is larger than the limit of ${this.maxFileBytes / 1e6} MB.`);
    }
    if (["document", "picture"].includes(kind)) this.dropUploads(["saved"]);
    return this.#latest(kind, async () =>
      this.call("upload", { kind, name: file.name, content: new Uint8Array(await file.arrayBuffer()).toBase64() }),
    );
  }

  /** The visitor has chosen something else for the form, so a file that is still on its way must not replace that.
   * @param {string[]} kinds */
  dropUploads(kinds = ["document", "picture", "saved"]) {
    for (const kind of kinds) delete this.#uploads[kind];
  }

  /** Of two files of a kind that are on their way, only the later one's result or error ever comes.
   * @template Result @param {string} kind @param {() => Promise<Result>} send @returns {Promise<Result>} */
  async #latest(kind, send) {
    const mine = (this.#uploads[kind] = send());
    await mine.catch(() => {});
    return this.#uploads[kind] === mine ? mine : new Promise(() => {});
  }

  /** A report as a page's messages, or a request. @param {File} file @returns {Promise<Page | Form>} */
  async openFile(file) {
    this.dropUploads();
    const json = await this.#latest("saved", () => this.#zipped("open_file", { name: file.name }, file, file.name));
    return JSON.parse(new TextDecoder().decode(json));
  }

  /** The report's JSON. @param {Page} page */
  saveReport(page) {
    return this.#zipped("save_report", {}, JSON.stringify(page), "This report");
  }

  /** @param {string} name @param {object} given @param {BlobPart} data @param {string} what */
  async #zipped(name, given, data, what) {
    const zipped = await through(data, new CompressionStream("gzip"));
    if (zipped.length > this.maxFileBytes) throw new Error(`${what} is too large for the page, even compressed.`);
    const answer = await this.call(name, { ...given, content: zipped.toBase64() });
    return through(Uint8Array.fromBase64(answer), new DecompressionStream("gzip"));
  }

  /** One of the server's own files. @param {string} name */
  async text(name) {
    if (this.source.text) return this.source.text(name);
    const response = await fetch(new URL(`../${name}`, import.meta.url)).catch(() => null);
    const text = response?.ok && (await response.text().catch(() => null));
    if (!text) throw new Error(LOST);
    return text;
  }

  /** How hard each layer and head looked into the context. Null once the server has let the run go.
   * @param {string} run @param {number} lane @param {number} context @returns {Promise<number[][] | null>} */
  heads(run, lane, context) {
    if (this.recordings.has(run)) return this.recordings.overview(run, lane);
    return this.call("heads", { secret: this.#secret, run, lane, context });
  }

  /**
   * One layer's attention for a lane, after the `have` rows held. Null once the server has let the run go.
   * @param {{run: string, lane: number, layer: number, head: number | null, have: number}} wanted
   * @returns {Promise<{heads: number, rows: string} | null>}
   */
  attention(wanted) {
    if (this.recordings.has(wanted.run)) return this.recordings.attention(wanted);
    return this.call("attention", { secret: this.#secret, ...wanted });
  }

  /** Start a task, which stops this page's earlier one of its kind. @param {string} kind @param {object} order */
  start(kind, order) {
    const task = { secret: this.#secret, kind, number: ++this.#tasks };
    // First a plain call: if a task meets a lost connection, Gradio reloads the page once it is back.
    const submit = () => this.call("open", { task }).then(() => this.source.submit({ ...order, task }));
    return new Feed(this, task, submit);
  }
}
