// What the sweep and Deep-Thinking's study share: Run and Stop, and the mark on a result that is out of date.

import { button, h, row, setText } from "../lib/dom.js";
import { outOfDate } from "../lib/format.js";
import { statusLine } from "../views/status.js";

/**
 * @param {Store} store @param {Studying} studying @param {StudyKind} kind
 * @param {{label: string, order: () => object, changes: (result: StudyResult<unknown>) => string[], results: HTMLElement}} study
 *   `changes` names what has changed since a result's inputs
 */
export function studyControls(store, studying, kind, { label, order, changes, results }) {
  const start = store.guard(kind, () => studying.start(kind, order()));
  const mark = h("p", { class: "kv-stale-mark", id: `${kind}-mark`, role: "status" });
  store.watch(
    (state) => [state[kind], state.draft, state.study, state.status[kind]],
    (state) => {
      const [result, status] = [state[kind], state.status[kind]?.state];
      const ended = !result?.complete
        ? "This result is incomplete."
        : status === "error"
          ? "This result is from before the error."
          : "";
      const text = result && (outOfDate(changes(result)) || (status !== "busy" && ended));
      setText(mark, text || "");
      results.hidden = !result;
      results.classList.toggle("kv-stale", Boolean(text));
    },
  );
  const stop = button("Stop", () => studying.stop(kind), { id: `stop-${kind}` });
  return [
    row(button(label, start, { id: `run-${kind}`, class: "kv-primary" }), stop, statusLine(store, kind)),
    mark,
    results,
  ];
}
