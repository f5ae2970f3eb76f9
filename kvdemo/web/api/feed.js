// The messages of one task. They are numbered, so a pull that fails can be repeated with nothing lost.

import { sleep } from "../lib/timers.js";

// Seconds between updates. Where a small machine also runs the model, every frame drawn holds up a token.
const CROWDED = navigator.hardwareConcurrency <= 4 && ["127.0.0.1", "localhost"].includes(location.hostname);
const GATHER = CROWDED ? 0.5 : 0.06;
const START_WITHIN = 30_000;
const TRIES = 4;

export class Feed {
  abandoned = false;
  #ratio = 0;
  #sendingRatio = false;

  /** @param {Api} api @param {object} task its name on the server @param {() => Promise<unknown>} submit sends the order */
  constructor(api, task, submit) {
    this.api = api;
    this.task = task;
    this.submit = submit;
    this.submitted = submit();
  }

  /**
   * Pass results on in batches, until the task ends or is abandoned. A failure is thrown.
   * @param {(messages: any[]) => void} receive @param {(text: string, fraction: number) => void} progress
   * @returns {Promise<"finished" | "stopped" | "abandoned">}
   */
  async follow(receive, progress) {
    try {
      await this.submitted;
      return await this.#read(receive, progress);
    } catch (error) {
      if (this.abandoned) return "abandoned";
      this.stop();
      throw error;
    }
  }

  /** @type {Feed["follow"]} */
  async #read(receive, progress) {
    const began = performance.now();
    for (let received = 0; !this.abandoned;) {
      const messages = await this.#pull(received);
      if (this.abandoned) break;
      received += messages.length;
      if (!received && performance.now() - began > START_WITHIN) {
        throw new Error("The server is too busy to start. Try again in a minute.");
      }
      const last = messages.at(-1);
      const results = messages.filter((message) => !["status", "done", "error", "renew"].includes(message.type));
      if (results.length) receive(results);
      // On ZeroGPU, the visitor's token expired in the queue. A new order carries a new one, and keeps its place.
      if (last?.type === "renew") await this.submit();
      if (last?.type === "status") progress(last.text, last.fraction);
      if (last?.type === "error") throw new Error(last.text);
      if (last?.type === "done") return last.stopped ? "stopped" : "finished";
    }
    return "abandoned";
  }

  /** @param {number} received @returns {Promise<any[]>} */
  async #pull(received) {
    for (let tries = 1; ; tries++) {
      try {
        return await this.api.call("pull", { task: this.task, received, gather: GATHER });
      } catch (error) {
        if (tries === TRIES) throw error;
        await sleep(500 * tries);
      }
    }
  }

  stop() {
    this.api.call("stop", { task: this.task }).catch(() => {});
  }

  /** Pass nothing more on. */
  abandon() {
    this.abandoned = true;
    this.stop();
  }

  /** Send the slider to the task. One call is under way at a time, so the last value always arrives last.
   * @param {number} ratio */
  async setRatio(ratio) {
    this.#ratio = ratio;
    if (this.#sendingRatio) return;
    this.#sendingRatio = true;
    for (let sent; sent !== this.#ratio;) {
      sent = this.#ratio;
      await this.api.call("ratio", { task: this.task, ratio: sent }).catch(() => {});
    }
    this.#sendingRatio = false;
  }
}
