// The page's calls to kvdemo/ui/lab.py, and the tasks that it starts there.

import { pack } from "./bytes.js";
import { sleep } from "./dom.js";

// Seconds between updates. Where a small machine also runs the model, every frame drawn holds up a token.
const CROWDED = navigator.hardwareConcurrency <= 4 && ["127.0.0.1", "localhost"].includes(location.hostname);
const GATHER = CROWDED ? 0.35 : 0.06;
const START_WITHIN = 30_000;
const LOST = "The server cannot be reached. Check the connection, then try again.";

export class Server {
  #number = 0;
  #secret = pack(crypto.getRandomValues(new Uint8Array(18)));
  task = null; // the newest, while it runs

  constructor(gradio, submit, maxFileBytes) {
    Object.assign(this, { gradio, submit, maxFileBytes });
  }

  async call(name, given) {
    let reply;
    try {
      reply = JSON.parse(await this.gradio.call({ name, arguments: given }));
    } catch {
      throw new Error(LOST);
    }
    if (reply.error) throw new Error(reply.error);
    return reply.result;
  }

  /** A call about one of this page's tasks. */
  tell(name, number, given = {}) {
    return this.call(name, { secret: this.#secret, number, ...given });
  }

  async upload(kind, file) {
    if (file.size > this.maxFileBytes) throw new Error(`${file.name} is larger than the limit of ${this.maxFileBytes / 1e6} MB.`);
    return this.call("upload", { kind, name: file.name, content: pack(new Uint8Array(await file.arrayBuffer())) });
  }

  /**
   * Run a task, which stops any other. `receive` gets its results in batches, and `status` its progress and failure.
   * Gives "finished", "stopped" or "failed"; or "abandoned", once something newer has its display.
   */
  async perform(order, status, receive) {
    const task = { kind: order.kind, number: ++this.#number };
    if (this.task?.kind === task.kind) this.task.abandoned = true;
    this.task = task;
    status.busy("Starting");
    this.submit({ ...order, secret: this.#secret, number: task.number });
    const began = performance.now();
    try {
      for (let received = 0; ; ) {
        const messages = await this.#pull(task.number, received);
        if (task.abandoned) return "abandoned";
        if (task.number < this.#number - 1) return status.say("Stopped."), "stopped";
        received += messages.length;
        if (!received && performance.now() - began > START_WITHIN) throw new Error("The server is too busy to start. Try again in a minute.");
        const last = messages.at(-1);
        if (last?.type === "status") status.busy(last.text, last.fraction);
        receive(messages.filter((message) => !["status", "done", "error"].includes(message.type)), task);
        if (last?.type === "error") throw new Error(last.text);
        if (last?.type === "done") return status.say(last.stopped ? "Stopped." : "", "done"), last.stopped ? "stopped" : "finished";
      }
    } catch (error) {
      this.tell("stop", task.number).catch(() => {});
      status.fail(error.message);
      return "failed";
    } finally {
      if (this.task === task) this.task = null;
    }
  }

  /** Messages are numbered, so a pull that fails can be repeated with nothing lost. */
  async #pull(number, received) {
    for (let tries = 1; ; tries++) {
      try {
        return await this.tell("pull", number, { received, gather: GATHER });
      } catch (error) {
        if (tries === 4) throw error;
        await sleep(500 * tries);
      }
    }
  }

  stop() {
    if (this.task) this.tell("stop", this.task.number).catch(() => {});
  }

  abandon() {
    this.stop();
    this.task.abandoned = true;
    this.task = null;
  }

  /** Send the slider to the running task. One call is under way at a time, so the last value always arrives last. */
  async setRatio(ratio) {
    const { task } = this;
    if (task?.kind !== "run") return;
    task.ratio = ratio;
    if (task.sending) return;
    task.sending = true;
    for (let sent; sent !== task.ratio; ) await this.tell("ratio", task.number, { ratio: (sent = task.ratio) }).catch(() => {});
    task.sending = false;
  }
}
