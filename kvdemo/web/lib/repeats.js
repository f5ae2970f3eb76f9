// JSON that holds each long string once, as kvdemo/viz/repeats.py writes it.

/** @param {string} text */
export function withRepeats(text) {
  const { strings, value } = JSON.parse(text);
  /** @param {any} part */
  function restored(part) {
    if (part === null || typeof part !== "object") return part;
    if ("$" in part) return strings[part.$];
    for (const name of Object.keys(part)) part[name] = restored(part[name]);
    return part;
  }
  return restored(value);
}
