// Drives the board: starts runs, follows their stream, and carries the slider to the masks and the server.

import { debounce, percent } from "./dom.js";
import { Run } from "./run.js";

export class Comparison extends EventTarget {
  #slid = false; // the slider has moved since the run on show began
  #held = false; // and has not been let go

  constructor(form, server, board, metered) {
    super();
    Object.assign(this, { form, server, board, metered });
    form.addEventListener("lanes", () => this.#introduce());
    form.addEventListener("options", () => this.#introduce());
  }

  #introduce() {
    if (!this.board.run) this.board.introduce(this.form.lanes, this.form.strategies);
  }

  #announce(what) {
    this.dispatchEvent(new Event(what));
  }

  get #streaming() {
    return this.server.task?.kind === "run";
  }

  /** Empty the board, or fill it with a saved run. A run that still streams is stopped and no longer shown. */
  show(run = null) {
    if (this.#streaming) this.server.abandon();
    this.#slid = false;
    this.#again.cancel();
    if (run) this.board.show(run);
    else this.board.introduce(this.form.lanes, this.form.strategies);
    this.#announce(run ? "run" : "masks");
  }

  async generate() {
    const { board, form } = this;
    const order = { kind: "run", request: form.request };
    this.#slid = false;
    this.#again.cancel();
    let run = null;
    const ending = await this.server.perform(order, board.status, (messages, task) => {
      for (const message of messages) {
        if (message.type === "start") run = Object.assign(Run.begin(message, form.settings.drawing), { number: task.number });
        else if (message.type === "step") run.step(message);
        else run.report = message.report;
      }
      if (!messages.length) return;
      run.previewAt(this.#slid ? form.percent : null);
      board.status.busy(`Writing token ${Math.min(run.steps + 1, run.limit)} of ${run.limit}`);
      if (board.run === run) return board.update();
      board.show(run);
      this.#announce("run");
    });
    if (ending !== "finished") return;
    board.status.say(board.run.lanes.some((lane) => lane.preview) ? "Done. Now drag the slider." : "Done.", "done");
    // A move that came too late for the last token.
    if (this.#slid && !this.#held && run.previewAt(form.percent) && !run.changes.size) this.release();
  }

  slide(value) {
    const { board, form } = this;
    this.#slid = this.#held = true;
    this.#again.cancel();
    form.slide(value);
    this.server.setRatio(value / 100);
    this.#introduce();
    const previewing = board.preview(value);
    this.#announce("masks");
    if (!board.run || this.server.task) return;
    const next = this.metered ? "Press Generate to answer again, which uses GPU quota." : "Let go to answer again.";
    board.status.say(previewing ? `Masks and bytes preview ${percent(value / 100)} removed. ${next}` : "");
  }

  release() {
    this.#held = false;
    const stale = this.board.run?.lanes.some((lane) => lane.movable && lane.ratio !== this.form.percent / 100);
    if (stale && !this.metered && !this.#streaming) this.#again();
  }

  // Arrow keys release the slider at every press.
  #again = debounce(() => this.board.status.guard(() => this.generate())(), 250);
}
