// Comparisons to and from reports. A report's `view` holds what only the page draws, the ladder's runs included.
//
// Those runs are saved packed: without the prompt, and with each mask as bits. Opening packs the report's own run
// too, has the server judge each, and turns them into the messages that a live run sends.

import { pack, packBits, unpackBits } from "../lib/bytes.js";
import { range } from "../lib/numbers.js";
import { Layers } from "./layers.js";

/** @typedef {{labels?: string[], attention?: (string | null)[], preview?: PackedPreview | null, plot?: BudgetSearch | null}} LaneView */
/** @typedef {LaneResult & {kept: string, final_kept: string}} PackedLane */
/** @typedef {Results & {lanes: PackedLane[], specs: LaneSpec[], columns: number[] | null, views: LaneView[]}} PackedRun */
/** @typedef {LaneResult & {kept: number[][][], final_kept: number[][][]}} ReportLane */
/**
 * @typedef {Omit<Results, "lanes"> & {
 *   format: number, request: RunRequest, context_ids: number[], question_ids: number[], prompt_pieces?: string[], lanes: ReportLane[],
 *   view?: {
 *     picture?: Prompt["picture"], labels?: Prompt["labels"], lanes?: LaneView[], ladder?: PackedRun[],
 *     follow_ups?: import("./questions.js").SavedFollowUp[], tallies?: {ratio: number | null, tally: Tally | null}[]
 *   } | null
 * }} Report
 */

/** The report of one finished run of a comparison. @param {Comparison} comparison @param {Run} run @returns {Report} */
export function toReport(comparison, run) {
  const { layers, context_ids, question_ids, pieces, picture, labels } = run.prompt;
  /** @param {string} bits @param {number} length */
  const positions = (bits, length) => {
    const mask = unpackBits(bits, run.rows * length);
    /** @param {number} row */
    const held = (row) => range(length).filter((at) => mask[row * length + at]);
    return range(layers.count).map((layer) => layers.rowsOf(layer, null).map(held));
  };
  const { specs, columns, views, lanes, ...results } = packRun(run);
  return {
    format: 2,
    request: run.request,
    context_ids,
    question_ids,
    prompt_pieces: pieces,
    ...results,
    lanes: run.lanes.map(({ index, seen }) => {
      const lane = /** @type {PackedLane} */ (lanes[index]);
      return { ...lane, kept: positions(lane.kept, run.context), final_kept: positions(lane.final_kept, seen) };
    }),
    view: {
      picture,
      labels,
      lanes: views.map((view, at) => ({
        ...view,
        preview: comparison.previews[at]?.packed ?? null,
        plot: comparison.searches[at],
      })),
      ladder: ladderBeside(comparison, run).map(packRun),
    },
  };
}

/** @param {Comparison} comparison @param {Run} run */
function ladderBeside(comparison, run) {
  return comparison.answered.flatMap((ratio) => comparison.runs.get(ratio) ?? []).filter((other) => other !== run);
}

/** @param {Run} run @returns {PackedRun} */
export function packRun(run) {
  const results = /** @type {Results} */ (run.results);
  const lanes = run.lanes.map((lane) => {
    const { held, stride, seen } = lane.mask;
    const final = new Uint8Array(run.rows * seen);
    for (let row = 0; row < run.rows; row++) final.set(held.subarray(row * stride, row * stride + seen), row * seen);
    if (!lane.slice) lane.putAway();
    return { ...results.lanes[lane.index], kept: lane.start.kept, final_kept: packBits(final) };
  });
  const views = run.lanes.map(({ tokens }) => ({
    labels: tokens.map((token) => token.label),
    attention: tokens.map((token) => token.attention && pack(token.attention)),
  }));
  return { ...results, lanes, specs: run.request.lanes, columns: run.columns, views };
}

/** What `judgeReport` would give for `toReport`'s report, for a file that must open without the server.
 * @param {Comparison} comparison @param {Run} run @returns {Judgement[]} */
export function knownJudgements(comparison, run) {
  return [run, ...ladderBeside(comparison, run)].map(({ request, verdict, lanes }) => ({
    request: { ...request, context: "", image: null }, // the report has these
    verdict: /** @type {Verdict} */ (verdict),
    lanes: lanes.map(({ start: { title, movable, packed, size }, result }) => ({
      title,
      movable,
      packed,
      size,
      held_bytes: result?.held_bytes ?? null,
    })),
  }));
}

/** A report's own run, and then its ladder's. @param {Report} report @returns {PackedRun[]} */
export function packedRuns(report) {
  const { timing, context_bytes, full_cache_bytes, windows, context_ids, question_ids, view } = report;
  const layers = layersOf(report);
  const rows = layers.rowsOf(null, null);
  /** @param {number[][][]} table @param {number} length */
  const bits = (table, length) => {
    const [mask, heads] = [new Uint8Array(layers.rows * length), table.flat()];
    rows.forEach((row, head) => heads[head].forEach((at) => at < length && (mask[row * length + at] = 1)));
    return packBits(mask);
  };
  const lanes = report.lanes.map((lane) => ({
    ...lane,
    kept: bits(lane.kept, context_ids.length),
    final_kept: bits(lane.final_kept, context_ids.length + question_ids.length + lane.token_ids.length - 1),
  }));
  const own = {
    timing,
    context_bytes,
    full_cache_bytes,
    windows,
    lanes,
    specs: report.request.lanes,
    columns: null,
    views: view?.lanes ?? [],
  };
  return [own, ...(view?.ladder ?? [])];
}

/** The server's judgement of each of `runs`. @param {Api} api @param {Report} report @param {PackedRun[]} runs */
export async function judgeRuns(api, report, runs) {
  const { format, context_ids, question_ids, prompt_pieces } = report;
  const layer_heads = layersOf(report).layerHeads;
  /** @type {Judgement[]} */
  const judgements = [];
  for (const { specs, columns, views, ...results } of runs) {
    const request = { ...report.request, lanes: specs, ...(columns && { ratio_changes: [] }) };
    const whole = { format, request, context_ids, question_ids, prompt_pieces, ...results };
    judgements.push(await api.call("judge", { report: whole, layer_heads }));
  }
  return judgements;
}

/** @param {Report} report */
const layersOf = ({ lanes: [{ kept }], windows }) =>
  new Layers(
    kept.map((heads) => heads.length),
    windows ?? [],
  );

/** @param {Report} report @param {PackedRun[]} runs @param {Judgement[]} judgements @returns {ComparisonMessage[]} */
export function toMessages(report, runs, judgements) {
  const { request, context_ids, question_ids, view } = report;
  const layers = layersOf(report);
  /** @type {Prompt} */
  const prompt = {
    request,
    layers,
    layer_heads: layers.layerHeads,
    windows: report.windows ?? [],
    context_ids,
    question_ids,
    pieces: [...context_ids, ...question_ids].map((id, at) => report.prompt_pieces?.[at] ?? `[${id}]`),
    labels: view?.labels ?? {},
    picture: view?.picture?.uri?.startsWith("data:image/") ? view.picture : null, // never another host's
  };
  const [own, ...rungs] = runs.map((run, at) => runMessages(prompt, run, judgements[at]));
  /** @type {ComparisonMessage[]} */
  const ladder = rungs.map((messages, at) => ({ type: "rung", columns: runs[at + 1].columns ?? [], messages }));
  return [{ type: "prompt", ...prompt }, ...own, ...ladder];
}

/** @param {Prompt} prompt @param {PackedRun} run @param {Judgement} judgement @returns {RunMessage[]} */
function runMessages(prompt, { specs, columns, views, ...run }, { request, verdict, lanes: facts }) {
  const lanes = /** @type {PackedLane[]} */ (run.lanes);
  const steps = Math.max(...lanes.map((lane) => lane.token_ids.length));
  const end = prompt.pieces.length + steps;
  const starts = lanes.map(({ kept }, at) => {
    return {
      ...facts[at],
      spec: request.lanes[at],
      kept,
      preview: views[at]?.preview ?? null,
      plot: views[at]?.plot ?? null,
    };
  });
  /** @param {number} step @returns {RunMessage} */
  const stepMessage = (step) => ({
    type: "step",
    ratio: request.ratio_changes.find((change) => change.step === step)?.ratio ?? null,
    tokens: lanes.flatMap((lane, at) => {
      const count = lane.token_ids.length;
      if (step >= count) return [];
      return {
        lane: at,
        ...savedToken(lane, views[at], step),
        flips: step === count - 1 ? flips(prompt, lane, end) : "",
      };
    }),
  });
  const results = lanes.map(({ kept, final_kept, ...lane }, at) => ({
    ...lane,
    size: facts[at].size,
    held_bytes: facts[at].held_bytes,
  }));
  return [
    { type: "start", id: null, end, lanes: starts },
    ...range(steps).map(stepMessage),
    { type: "finished", results: { ...run, lanes: results }, ratio_changes: request.ratio_changes, verdict },
  ];
}

/** @param {LaneResult} lane @param {LaneView | undefined} view @param {number} step */
function savedToken(lane, view, step) {
  return {
    text: lane.pieces?.[step] ?? (step ? "" : lane.text),
    label: view?.labels?.[step] ?? lane.pieces?.[step] ?? `[${lane.token_ids[step]}]`,
    logprob: lane.logprobs[step],
    kl: lane.kl?.[step] ?? null,
    lost: lane.attention_lost?.[step] ?? null,
    departs: step === lane.first_divergence,
    attention: view?.attention?.[step] ?? null,
  };
}

/** The entries in which a lane's last mask differs from its first. @param {Prompt} prompt @param {PackedLane} lane @param {number} end */
function flips(prompt, lane, end) {
  const [rows, context] = [prompt.layers.rows, prompt.context_ids.length];
  const seen = prompt.pieces.length + lane.token_ids.length - 1;
  const [kept, final] = [unpackBits(lane.kept, rows * context), unpackBits(lane.final_kept, rows * seen)];
  const changed = [];
  for (let row = 0; row < rows; row++) {
    for (let at = 0; at < seen; at++) {
      if (final[row * seen + at] !== (at < context ? kept[row * context + at] : 1)) changed.push(row * end + at);
    }
  }
  return pack(Int32Array.from(changed));
}
