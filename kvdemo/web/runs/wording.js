// A lane's settings in a few words.

import { sliderWords } from "../lib/format.js";
import { toRatio } from "../lib/numbers.js";
import { hasSize, optionOf, takesAmount } from "../state/draft.js";

/** @param {LaneSpec} spec @param {number | null} ratio @param {Settings} settings */
export function describeAmount(spec, ratio, settings) {
  const bits = optionOf(spec, settings.strategies[spec.strategy], "bits");
  const amount = spec.budget ? `${spec.budget} tokens a head` : sliderWords(ratio ?? 0, hasSize(spec));
  const foreign = !(spec.strategy in settings.strategies); // a report's plug-in, which always takes an amount
  return [
    spec.options.profile && "budget file",
    (foreign || takesAmount(spec, settings)) && amount,
    ...["keys", "values"].map((side) => spec.options[side] && `${spec.options[side]} ${side}`),
    bits && `${bits} bits`,
  ]
    .filter(Boolean)
    .join(" · ");
}

/** For what a column's mask shows. @param {Column} column @param {Settings} settings */
export function amountOf({ lane, previewed }, settings) {
  return describeAmount(lane.start.spec, previewed === null ? lane.ratio : toRatio(previewed), settings);
}
