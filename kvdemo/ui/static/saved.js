// Runs to and from reports. A report's `view` holds what only the page draws.

import { pack, unpack } from "./bytes.js";
import { range } from "./dom.js";
import { Run } from "./run.js";

export function toReport(run) {
  const positions = (mask, stride, seen) =>
    range(run.layers).map((layer) =>
      range(run.heads).map((head) => range(seen).filter((at) => mask[(layer * run.heads + head) * stride + at])),
    );
  const lanes = run.lanes.map((lane, index) => ({
    ...run.report.lanes[index],
    kept: positions(lane.kept, run.context, run.context),
    final_kept: positions(lane.held, run.end, lane.seen),
  }));
  const views = run.lanes.map(({ tokens, preview, plot }) => ({
    labels: tokens.map((token) => token.label),
    attention: tokens.map((token) => token.attention && pack(token.attention)),
    preview: preview && { rank: pack(preview.rank), counts: pack(preview.counts), bytes: preview.bytes },
    plot,
  }));
  return { ...run.report, lanes, view: { picture: run.picture, labels: run.labels, lanes: views } };
}

export function fromReport(report, drawing) {
  const { request, view } = report;
  const ids = [...report.context_ids, ...report.question_ids];
  const [layers, heads, context] = [report.lanes[0].kept.length, report.lanes[0].kept[0].length, report.context_ids.length];
  const end = ids.length + Math.max(...report.lanes.map((lane) => lane.token_ids.length));
  const mask = (table, stride) => {
    const flat = new Uint8Array(layers * heads * stride);
    table.flat().forEach((positions, row) => positions.forEach((at) => (flat[row * stride + at] = 1)));
    return flat;
  };
  const start = {
    request, layers, heads, context, end,
    pieces: ids.map((id, at) => report.prompt_pieces?.[at] ?? `[${id}]`),
    labels: view?.labels ?? {},
    picture: view?.picture?.uri?.startsWith("data:image/") ? view.picture : null, // never another host's
    context_bytes: report.context_bytes,
    full_cache_bytes: report.full_cache_bytes,
    lanes: report.lanes.map((lane, index) => ({ ...view?.lanes?.[index], kept: mask(lane.kept, context), details: lane.details })),
  };
  const run = new Run(start, drawing);
  run.lanes.forEach((lane, index) => {
    const saved = report.lanes[index];
    lane.tokens = tokensOf(saved, view?.lanes?.[index]);
    const final = mask(saved.final_kept, end);
    const flips = [];
    final.forEach((held, at) => at % end < lane.seen && held !== lane.held[at] && flips.push(at));
    lane.flip(flips);
    const changes = request.ratio_changes.filter((change) => change.step < lane.tokens.length);
    if (lane.movable && changes.length) lane.ratio = changes.at(-1).ratio;
  });
  run.changes = new Map(request.ratio_changes.map((change) => [change.step, change.ratio]));
  run.report = report;
  return run;
}

function tokensOf(lane, view) {
  return lane.token_ids.map((id, at) => ({
    text: lane.pieces?.[at] ?? (at ? "" : lane.text),
    label: view?.labels?.[at] ?? lane.pieces?.[at] ?? `[${id}]`,
    logprob: lane.logprobs[at],
    kl: lane.kl?.[at] ?? null,
    lost: lane.attention_lost?.[at] ?? null,
    departs: at === lane.first_divergence,
    bytes: lane.cache_bytes,
    attention: view?.attention?.[at] ? unpack(view.attention[at]) : null,
  }));
}
