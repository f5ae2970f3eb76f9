// The draft is the request as it stands in the form. These turn one into the other, and tell two drafts apart.

import { whole } from "../lib/format.js";
import { toNumber, toPercent, toRatio } from "../lib/numbers.js";

/** Each field of a request, as a message speaks of it. */
export const FIELD_NAMES = /** @type {const} */ ({
  model: "the model",
  dtype: "the precision",
  system: "the system prompt",
  context: "the context",
  question: "the question",
  answer_prefix: "the start of the answer",
  expected: "the expected answer",
  image: "the picture",
  lanes: "the lanes",
  bySize: "what the slider sets",
  max_new_tokens: "the number of new tokens",
  temperature: "the temperature",
  top_p: "top-p",
  seed: "the seed",
  question_visible: "whether the question is compressed",
  thinking: "whether the model thinks first",
  ignore_eos: "whether answers go on past their end",
  drift: "whether drift is measured",
  context_ids: "the context",
  question_ids: "the question",
  forced_ids: "the forced tokens",
});
export const NUMBER_LABELS = { max_new_tokens: "New tokens", temperature: "Temperature", top_p: "Top-p", seed: "Seed" };

// An edit or a drag must show without the server, so the next five answer for a lane in the form as `Lane` does in
// Python. A test holds the two to the same answers.

/** Whether a lane removes as much as it is told to. @param {LaneSpec} lane @param {Settings} settings */
export function takesAmount(lane, settings) {
  const strategy = settings.strategies[lane.strategy];
  return Boolean(strategy?.evicts) && !strategy.amountOptions.some((name) => lane.options[name]);
}
/** @param {LaneSpec} lane @param {Settings} settings */
export const followsSlider = (lane, settings) => takesAmount(lane, settings) && !lane.pinned && lane.budget === null;
/** @param {LaneSpec} lane */
export const hasSize = (lane) => lane.size != null;
/** Where a lane stands on the slider: its ratio, or the share of the memory that its size leaves out. @param {LaneSpec} lane */
export const sliderOf = (lane) => (lane.size == null ? lane.ratio : +(1 - lane.size).toFixed(12));
/** @param {LaneSpec} lane @param {number} ratio @param {boolean} bySize @returns {LaneSpec} */
export const placedAt = (lane, ratio, bySize) =>
  bySize ? { ...lane, ratio: null, size: +(1 - ratio).toFixed(12) } : { ...lane, ratio, size: null };
/** @param {string} text */
export const lines = (text) =>
  text
    .split("\n")
    .map((line) => line.trim())
    .filter(Boolean);

/** A request's `expected`, from a box with one accepted answer on each line. @param {string} text */
export const expectedOf = (text) => (lines(text).length > 1 ? lines(text) : (lines(text)[0] ?? null));

/** A lane that follows the slider, with default options. @param {string} strategy @returns {LaneSpec} */
export const newLane = (strategy) => ({ strategy, ratio: null, budget: null, options: {}, pinned: false, size: null });

/**
 * Lanes that stand apart from the slider are pinned where they are. If it moves no lane, it stays at `percent`.
 * @param {Form} form @returns {Draft}
 */
export function fromForm({ request: { format, ...request }, slider }, percent = 50) {
  return {
    ...request,
    lanes: request.lanes.map((lane, index) => (slider.apart.includes(index) ? { ...lane, pinned: true } : lane)),
    expected: [request.expected ?? []].flat().join("\n"),
    max_new_tokens: `${request.max_new_tokens}`,
    temperature: `${request.temperature}`,
    top_p: `${request.top_p}`,
    seed: `${request.seed}`,
    percent: slider.end === null ? percent : toPercent(slider.end),
    bySize: slider.by_size,
    wrongPercent: null,
    borrowed: [],
    followUps: [],
  };
}

/** Throws, in the words of the form, if a box holds something that cannot run.
 * @param {Draft} draft @param {Settings} settings @returns {RunRequest} */
export function toRequest(draft, settings) {
  const { percent, bySize, wrongPercent, borrowed, followUps, ...fields } = draft;
  for (const name of /** @type {const} */ (["system", "context", "question", "answer_prefix", "expected"])) {
    checkLength(FIELD_NAMES[name], draft[name] ?? "", settings.maxCharacters);
  }
  /** @param {NumberField} name @param {string} type */
  const number = (name, type) =>
    readNumber(`“${NUMBER_LABELS[name]}”`, draft[name], { ...settings.numbers[name], type });
  return {
    format: settings.format,
    ...fields,
    lanes: lanesOf(draft, settings),
    expected: expectedOf(draft.expected),
    max_new_tokens: number("max_new_tokens", "int"),
    temperature: number("temperature", "float"),
    top_p: number("top_p", "float"),
    seed: number("seed", "int"),
  };
}

/** The lanes at the slider's ratio, or at the one that a replayed move starts from.
 * @param {Draft} draft @param {Settings} settings */
export function lanesOf(draft, settings) {
  if (draft.wrongPercent !== null) readSlider(draft.wrongPercent, draft.bySize, settings);
  return draft.lanes.map((lane, index) => {
    const takesNone = settings.strategies[lane.strategy]?.evicts === false;
    if (takesNone && (lane.pinned || lane.budget !== null || hasSize(lane)))
      lane = { ...newLane(lane.strategy), options: lane.options };
    checkLane(lane, index, settings);
    const replays = draft.ratio_changes.length > 0 && sliderOf(lane) !== null;
    return followsSlider(lane, settings) && !replays ? placedAt(lane, toRatio(draft.percent), draft.bySize) : lane;
  });
}

/** @param {string | number} text @param {Settings} settings */
export function readPercent(text, settings, label = "The share removed") {
  return readNumber(label, text, { low: 0, high: settings.maxPercent, type: "float" }, "%");
}

/** From the slider's position to what its box shows, and back. @param {number} percent @param {boolean} bySize */
export const shownPercent = (percent, bySize) => (bySize ? +(100 - percent).toFixed(10) : percent);

/** The slider's position, from its box. @param {string} text @param {boolean} bySize @param {Settings} settings */
export function readSlider(text, bySize, settings) {
  if (!bySize) return readPercent(text, settings);
  return shownPercent(readSize(text, settings), true);
}

/** @param {string | number} text @param {Settings} settings */
function readSize(text, settings) {
  return readNumber("The size", text, { low: 100 - settings.maxPercent, high: 100, type: "float" }, "%");
}

/** @param {string} label @param {string | number} text @param {NumberRule & {type: string}} rule */
export function readNumber(label, text, { low, high, type }, unit = "") {
  const value = `${text}`.trim() === "" ? NaN : toNumber(text);
  const valid = type === "int" ? Number.isInteger(value) : Number.isFinite(value);
  if (valid && value >= (low ?? -Infinity) && value <= (high ?? Infinity)) return value;
  const limits =
    (low == null ? "" : ` from ${whole(low)}`) + (high == null || high > 1e15 ? "" : ` to ${whole(high)}${unit}`);
  const given = Number.isFinite(value)
    ? `, not ${value}${unit}`
    : /^(|\?|NaN)$/.test(`${text}`.trim())
      ? ""
      : `, not “${text}”`;
  throw new Error(`${label} must be ${type === "int" ? "a whole number" : "a number"}${limits}${given}.`);
}

/** @param {LaneSpec} lane @param {number} index @param {Settings} settings */
function checkLane(lane, index, settings) {
  const strategy = settings.strategies[lane.strategy];
  /** @param {string} label */
  const named = (label) => `Lane ${index + 1} (${strategy.title}): “${label}”`;
  if (!strategy) throw new Error(`Lane ${index + 1} uses ${lane.strategy}, which this server lacks. Choose another.`);
  if (lane.budget !== null) readNumber(named("Entries per head"), lane.budget, { low: 1, high: null, type: "int" });
  if (lane.pinned && lane.ratio !== null) readPercent(toPercent(lane.ratio), settings, named("Own share removed"));
  if (lane.pinned && lane.size != null && !(lane.size > 0 && lane.size <= 1))
    throw new Error(`${named("Own size")} must be above 0 and at most 100%.`);
  for (const option of strategy.options) {
    if (lane.options[option.name] != null && ["int", "float"].includes(option.type)) {
      readNumber(named(option.help || option.name), lane.options[option.name], option);
    }
  }
}

/** @param {string} name @param {string} text @param {number} limit */
function checkLength(name, text, limit) {
  const length = text.length > limit ? text.length - (text.match(/[\uD800-\uDBFF]/g)?.length ?? 0) : 0;
  if (length > limit)
    throw new Error(`There are ${whole(length)} characters in ${name}; the limit is ${whole(limit)}.`);
}

/**
 * What tells two drafts apart, in words. The slider's position does not.
 * @param {Draft} one @param {Draft} other @param {Settings} settings
 * @param {(lanes: LaneSpec[]) => unknown} [essence] what matters of the lanes, if not all
 */
export function differences(one, other, settings, essence) {
  /** @param {LaneSpec} lane */
  const amount = (lane) =>
    takesAmount(lane, settings) && !followsSlider(lane, settings) && [lane.ratio, lane.budget, lane.size ?? null];
  essence ??= (lanes) => lanes.map((lane) => [lane.strategy, Object.entries(lane.options).sort(), amount(lane)]);
  /** @param {Draft} draft @param {keyof typeof FIELD_NAMES} name */
  const valueOf = (draft, name) => {
    if (name === "lanes") return JSON.stringify(essence(draft.lanes));
    if (name === "bySize") return draft.bySize && draft.lanes.some((lane) => followsSlider(lane, settings));
    if (name === "expected") return lines(draft.expected).join("\n");
    if (name === "system") return draft.system; // an empty one is not the template's own
    const value = draft[name];
    if (name in NUMBER_LABELS) return value === "" ? "" : `${toNumber(`${value}`)}`;
    return Array.isArray(value) ? value.join() : (value ?? "");
  };
  const names = /** @type {(keyof typeof FIELD_NAMES)[]} */ (Object.keys(FIELD_NAMES));
  const changed = names.filter((name) => one[name] !== other[name] && valueOf(one, name) !== valueOf(other, name));
  return [...new Set(changed.map((name) => FIELD_NAMES[name]))];
}
