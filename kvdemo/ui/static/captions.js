// The words around the maps: their legend, what they show, what the run cost, and the tooltip.

import { fill, h, size, whole } from "./dom.js";
import { KEYS, dragZooms } from "./maps.js";
import { VIRIDIS, theme } from "./plot.js";

export function legend(run) {
  const swatch = (background, more = "") => h("i", { style: `background:${background};${more}` });
  const keys = KEYS.filter(([key]) => key !== "packed" || run.lanes.some((lane) => lane.bits));
  const scale = swatch(`linear-gradient(90deg,${VIRIDIS})`, "width:70px");
  return [
    ...keys.map(([key, name]) => h("span", {}, swatch(theme()[key]), name)),
    h("span", {}, "attention 10", h("sup", {}, `−${run.drawing.decades}`), scale, "1"),
  ];
}

/** `slice` is the chosen layer's attention, if a layer is chosen. */
export function caption(run, slice) {
  const heads = () => (slice.head !== null && (slice.heads > 1 || run.heads === 1) ? `KV head ${slice.head}` : "the mean of its heads");
  const attention = !run.lanes[0].tokens[0]?.attention ? "This report holds no attention."
    : slice?.heads ? `Attention is that of layer ${slice.layer}, ${heads()}.`
    : `Attention is the mean of all layers and heads${slice?.gone ? "; single layers are not held for this run" : ""}.`;
  return `${attention} ${dragZooms() ? "Drag across a map" : "Type positions"} to zoom. In an answer, orange is drift and ▸ the first departure from the full cache.`;
}

export function cost(run) {
  const timing = run.report?.timing;
  const clock = timing?.first_token_s && [
    `First token after ${timing.first_token_s.toFixed(2)} s${timing.prefill_reused ? ", with no second prefill" : ""}`,
    timing.step_ms && `, then ${timing.step_ms.toFixed(0)} ms a step for all lanes together`,
    timing.shared_with && `, shared with up to ${timing.shared_with} other runs`,
    ` (${timing.device}, ${timing.dtype}, ${timing.mode}). `,
  ];
  const aside = run.context_bytes && `Apart from the lanes, ${size(run.context_bytes)} hold the unpruned context, so that a lower ratio can bring tokens back.`;
  return [`${whole(run.context)} context tokens. `, clock, aside].flat().filter(Boolean).join("");
}

/** Adds a tooltip to the page. The function returned shows `lines` above a pointer, or hides them. */
export function tooltip() {
  const element = h("div", { class: "kv kv-tip", hidden: true });
  document.body.append(element);
  addEventListener("scroll", () => (element.hidden = true), { passive: true });
  return (lines, pointer) => {
    element.hidden = !lines;
    if (!lines) return;
    fill(element, lines.map((line) => h("div", {}, line)));
    element.style.left = `${Math.max(4, Math.min(pointer.clientX + 12, innerWidth - element.offsetWidth - 20))}px`;
    element.style.top = `${pointer.clientY - element.offsetHeight - 10}px`;
  };
}
