// The answer that a question's lanes are judged by: the visitor's own, or else one that the server found in the text.

import { lines } from "../state/draft.js";

export class AnswerKey {
  /** The visitor's: one accepted answer on each line. */
  expected = "";
  /** Null if the text has none, and undefined until the server has said. @type {string | null | undefined} */
  found = undefined;
  searching = false;
  /** Why the server could not look, or could not judge. */
  failure = "";
  /** The visitor has emptied the box, and so wants no suggestion. */
  declined = false;

  get suggested() {
    return lines(this.expected).length || this.declined ? null : (this.found ?? null);
  }

  /** Equal to `judgedBy` of a verdict that goes by it. */
  get id() {
    return idOf(this.suggested ? [this.suggested] : lines(this.expected), Boolean(this.suggested));
  }
}

/** @param {string[]} answers @param {boolean} suggested */
const idOf = (answers, suggested) => JSON.stringify([answers, suggested]);

/** @param {Verdict} verdict */
export const judgedBy = ({ answers, basis }) => idOf(answers, basis === "suggested");

/** For each question on a page that has a server to judge it. @type {WeakMap<Comparison, AnswerKey>} */
export const answerKeys = new WeakMap();
