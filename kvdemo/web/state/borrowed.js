// An example brings fields that suit only its own text. They go when that text is edited, and return with it.

import { exampleIn } from "./derived.js";
import { fromForm, newLane } from "./draft.js";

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

/** @param {LaneSpec} lane */
const ownAmount = ({ budget, pinned, ratio, size }) =>
  budget !== null ? `${budget} entries` : pinned ? `${ratio} ${size ?? null}` : null;

/**
 * An example may hold a lane to an amount of its own, such as a budget. That suits only its strategy on its text, so
 * the lane follows the slider once either changes, and gets the amount back when both return.
 * @param {Draft} before @param {Draft} after with the same number of lanes @param {Settings} settings
 */
export function lanesAfter(before, after, settings) {
  const [left, entered] = [before, after].map((draft) => exampleOf(draft, settings)?.lanes ?? []);
  const sameText = exampleIn(before, settings) === exampleIn(after, settings);
  const lanes = after.lanes.map((lane, at) => {
    const { strategy } = before.lanes[at];
    if (sameText && strategy === lane.strategy) return lane;
    const amount = ownAmount(lane);
    const borrowed = amount && left.some((one) => one.strategy === strategy && ownAmount(one) === amount);
    const lent = entered[at]?.strategy === lane.strategy && ownAmount(entered[at]) ? entered[at] : null;
    if (amount ? !borrowed : !lent) return lane;
    return { ...(lent ?? newLane(lane.strategy)), options: lane.options };
  });
  return lanes.every((lane, at) => lane === after.lanes[at]) ? after.lanes : lanes;
}
