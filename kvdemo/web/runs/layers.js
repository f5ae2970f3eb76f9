// A model's layers. The page numbers them all, as a report does. Masks and attention have rows only for the layers with
// attention, each padded to the most KV heads that any has, as in the engine.

import { range } from "../lib/numbers.js";

export class Layers {
  /** @param {number[]} layerHeads the KV heads of each layer: 0 for a recurrent or convolution layer @param {Windows} windows */
  constructor(layerHeads, windows) {
    this.layerHeads = layerHeads;
    this.count = layerHeads.length;
    this.mostHeads = Math.max(...layerHeads);
    /** The numbers of the layers that have attention. */
    this.attending = range(this.count).filter((layer) => layerHeads[layer] > 0);
    this.rows = this.attending.length * this.mostHeads;
    /** For each row, its layer's sliding window. */
    this.rowWindows = this.attending.flatMap((layer) => range(this.mostHeads).map(() => windows[layer] ?? null));
  }

  get allAttend() {
    return this.attending.length === this.count;
  }

  /** The rows of a layer and a head, either of which may be null for all. A head that a layer lacks has none.
   * @param {number | null} layer @param {number | null} head */
  rowsOf(layer, head) {
    return (layer === null ? this.attending : [layer]).flatMap((one) => {
      const first = this.attending.indexOf(one) * this.mostHeads;
      return range(this.layerHeads[one] ?? 0).flatMap((index) =>
        head === null || index === head ? first + index : [],
      );
    });
  }
}
