// A model's own sliding windows. What lies outside one is in no cache, the full one included: no strategy removed it.

export const OUTSIDE = "outside this layer's window";

/** The earliest position that a layer can still attend to after `seen` tokens, as in kvdemo/schema/spec.py.
 * @param {number | null | undefined} window @param {number} seen */
export const firstVisible = (window, seen) => (window ? Math.max(0, seen - window + 1) : 0);

/** The entries per head that each layer can see after `seen` tokens: none without attention.
 * @param {Prompt} prompt @param {number} seen */
export const reachOf = ({ layer_heads, windows }, seen) =>
  layer_heads.map((heads, layer) => (heads ? seen - firstVisible(windows[layer], seen) : 0));

/** One layer's window, or for all layers the widest. Null for none. @param {Prompt} prompt @param {number | null} layer */
export function windowOf({ windows, layers: { rowWindows } }, layer) {
  if (layer !== null) return windows[layer] ?? null;
  return rowWindows.every(Boolean) ? Math.max(...rowWindows.map(Number)) : null;
}

/** For what lies before `windowOf` that layer. @param {number | null} layer */
export const outsideWords = (layer) => (layer === null ? "outside every layer's window" : OUTSIDE);

/** Whether the run is long enough for a window to leave anything out. @param {Run} run */
export const outgrowsWindow = ({ prompt, start: { end } }) =>
  prompt.windows.some((window) => firstVisible(window, end - 1) > 0);
