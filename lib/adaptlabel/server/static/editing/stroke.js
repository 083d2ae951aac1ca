// A brush stroke in progress. It paints the mask on screen as the pointer moves.

import { BACKGROUND } from "../data/class_table.js";
import { isInsideBox } from "../data/geometry.js";
import { createUniformEdit } from "../data/mask.js";
import { interpolateLine } from "./shapes.js";

export class Stroke {
  #previousValues = new Map();
  #lastPoint = null;
  #options;

  /** Paint label `value` with a brush of `offsets` in slice `sliceIndex` of `plane`, only inside `box`. */
  constructor({ mask, classes, plane, sliceIndex, offsets, value, box }) {
    this.#options = { mask, classes, plane, sliceIndex, offsets, value, box };
  }

  /** Paint up to the (column, row) point `point`. */
  extendTo(point) {
    const { plane, sliceIndex } = this.#options;
    for (const linePoint of interpolateLine(this.#lastPoint ?? point, point)) {
      this.#stamp(plane.toVoxel(linePoint, sliceIndex));
    }
    this.#lastPoint = point;
  }

  /** Take the stroke out of the mask again, and return it as an edit. */
  finish() {
    const { mask, value } = this.#options;
    for (const [index, previousValue] of this.#previousValues) mask.setValue(index, previousValue);
    return createUniformEdit([...this.#previousValues.keys()], value);
  }

  #stamp([i, j, k]) {
    const { mask, classes, offsets, value, box } = this.#options;
    for (const offset of offsets) {
      const voxel = [i + offset[0], j + offset[1], k + offset[2]];
      if (!isInsideBox(voxel, box)) continue;
      const index = mask.geometry.toIndex(voxel);
      if (this.#previousValues.has(index) || !isEditable(classes, mask.values[index], value)) continue;
      this.#previousValues.set(index, mask.values[index]);
      mask.setValue(index, value);
    }
  }
}

/** Whether a tool may label a voxel of `currentValue` as `value`. Erasing background says nothing about it. */
export function isEditable(classes, currentValue, value) {
  return !classes.isProtected(currentValue) && (value !== BACKGROUND || currentValue !== BACKGROUND);
}
