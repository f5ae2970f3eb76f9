// Numbers and lists in words.

/** @param {number} share */
export const percent = (share, digits = 0) => `${(100 * share).toFixed(digits)}%`;
/** With a decimal only where it has one. @param {number} ratio */
export const exactPercent = (ratio) => `${+(100 * ratio).toFixed(4)}%`;
/** A place on the slider, as its box shows it. @param {number} ratio @param {boolean} bySize */
export const sliderPercent = (ratio, bySize) => (bySize ? `size ${exactPercent(1 - ratio)}` : exactPercent(ratio));
/** Such as "75% removed" or "size 25%". @param {number} ratio @param {boolean} bySize */
export const sliderWords = (ratio, bySize) => sliderPercent(ratio, bySize) + (bySize ? "" : " removed");
/** @param {number} number */
export const whole = (number) => number.toLocaleString("en-US");
/** A token that is all white space still shows. @param {string} token */
export const visible = (token) => token.replaceAll("\n", "↵").replaceAll("\t", "⇥").trim() || (token && "␣");
/** @param {string} token */
export const quoted = (token) => `“${visible(token)}”`;
/** @param {string[]} items */
export const listed = (items) => new Intl.ListFormat("en-GB").format(items);
/** A lane's size. @param {number} size */
export const sizeShare = (size) => percent(size, size < 0.0995 ? 1 : 0);

/** @param {number} count */
export function bytes(count) {
  if (count >= 1e9) return `${(count / 1e9).toLocaleString("en-US", { maximumFractionDigits: 2 })} GB`;
  return count < 1e5 ? `${(count / 1e3).toFixed(1)} kB` : `${(count / 1e6).toFixed(count < 1e6 ? 2 : 1)} MB`;
}

/** The mark on a result whose inputs have changed, or nothing. @param {string[]} changed */
export function outOfDate(changed) {
  return changed.length ? `Out of date: you have changed ${listed(changed)} since this ran.` : "";
}
