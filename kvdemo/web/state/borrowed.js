// An example brings fields that suit only its own text. They go when that text is edited, and return with it.

import { exampleIn } from "./derived.js";
import { fromForm } from "./draft.js";

const NAMES = /** @type {const} */ (["answer_prefix", "expected", "ignore_eos", "max_new_tokens"]);

/** What those fields are without an example. @param {Settings} settings */
function plainFields({ numbers }) {
  return { answer_prefix: "", expected: "", ignore_eos: false, max_new_tokens: `${numbers.max_new_tokens.default}` };
}

/** The example whose texts a draft has, if any. @param {Draft} draft @param {Settings} settings */
function exampleOf(draft, settings) {
  const example = settings.examples[exampleIn(draft, settings)];
  return example && fromForm(example);
}

/** Mark what a draft has from an example, however it came by it: a link to one counts too.
 * @param {Draft} draft @param {Settings} settings @returns {Draft} */
export function markBorrowed(draft, settings) {
  const [example, plain] = [exampleOf(draft, settings), plainFields(settings)];
  return { ...draft, borrowed: NAMES.filter((name) => draft[name] === example?.[name] && draft[name] !== plain[name]) };
}

/** @param {Draft} draft @param {Settings} settings @returns {Draft} */
export function withoutBorrowed(draft, settings) {
  const plain = Object.entries(plainFields(settings)).filter(([name]) =>
    draft.borrowed.some((borrowed) => borrowed === name),
  );
  return { ...draft, ...Object.fromEntries(plain), borrowed: [] };
}

/** The draft after an edit of its texts or its picture. @param {Draft} draft @param {Settings} settings @returns {Draft} */
export function afterTextEdit(draft, settings) {
  const [example, plain] = [exampleOf(draft, settings), plainFields(settings)];
  const names = NAMES.filter((name) => (example ? draft[name] === plain[name] : draft.borrowed.includes(name)));
  const values = Object.fromEntries(names.map((name) => [name, (example ?? plain)[name]]));
  return markBorrowed({ ...draft, ...values }, settings);
}
