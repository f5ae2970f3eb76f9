// Small sums.

/** @param {number} length */
export const range = (length) => Array.from({ length }, (_, index) => index);
/** @param {number[]} values */
export const mean = (values) => total(values) / values.length;
/** Without the float's noise: 33.3 gives 0.333. @param {number} percent */
export const toRatio = (percent) => +(percent / 100).toFixed(6);
/** @param {number} ratio */
export const toPercent = (ratio) => +(100 * ratio).toFixed(4);

/** The page prints thousands with commas, so it reads them too. "1,5" and "0,500" stay wrong. @param {string | number} text */
export const toNumber = (text) =>
  /^\s*[1-9]\d{0,2}(,\d{3})+(\.\d*)?\s*$/.test(`${text}`) ? +`${text}`.replaceAll(",", "") : +text;

/** As the slider would give it, so that the two can be compared. @param {number} ratio */
export const onSlider = (ratio) => toRatio(toPercent(ratio));

/** @param {ArrayLike<number>} values */
export function total(values) {
  let sum = 0;
  for (let at = 0; at < values.length; at++) sum += values[at];
  return sum;
}

/** @template Item @param {Item[]} items @param {(item: Item) => number} cost @returns {Item | undefined} */
export const least = (items, cost) => items.toSorted((one, other) => cost(one) - cost(other))[0];
