// A question's candidate outlines. evaluation/keystrokes.py simulates the same choices.

import { listBoxVoxels } from "../data/geometry.js";

export class CandidateOutlines {
  #fields;
  #session;
  #indices;

  /** `fields` is {label_value, window, as_drawn, alternatives}. Its answers are runs over the voxels of `window`. */
  constructor(fields, session) {
    this.#fields = fields;
    this.#session = session;
    this.labelValue = fields.label_value;
    this.window = fields.window;
    this.voxels = listBoxVoxels(fields.window);
    this.#indices = Uint32Array.from(this.voxels, (voxel) => session.geometry.toIndex(voxel));
  }

  get alternativeCount() {
    return this.#fields.alternatives.length;
  }

  /** Return the flat indices of the voxels that the choice of the mask as drawn confirms. */
  listConfirmedIndices() {
    return this.#listEntries(this.#fields.as_drawn).map(({ position }) => this.#indices[position]);
  }

  /** Return the edit of alternative `alternativeIndex`. */
  createEdit(alternativeIndex) {
    const entries = this.#listEntries(this.#fields.alternatives[alternativeIndex]);
    return {
      indices: Uint32Array.from(entries, ({ position }) => this.#indices[position]),
      values: Uint8Array.from(entries, ({ value }) => value),
    };
  }

  /** Return the label value of each of `voxels` as drawn, or after the choice of alternative `alternativeIndex`. */
  getValues(alternativeIndex = null) {
    const values = Uint8Array.from(this.#indices, (index) => this.#session.mask.values[index]);
    const runs = alternativeIndex === null ? [] : this.#fields.alternatives[alternativeIndex];
    for (const { position, value } of this.#listEntries(runs)) values[position] = value;
    return values;
  }

  /** Decode `runs`, without the voxels that the user has labeled: the server may not have known of those. */
  #listEntries(runs) {
    const firstIndex = this.#indices[0];
    const lastIndex = this.#indices.at(-1);
    const labeledIndices = new Set();
    for (const { edit, absent } of this.#session.undoStack) {
      if (!edit || absent) continue;
      for (const index of edit.indices) if (index >= firstIndex && index <= lastIndex) labeledIndices.add(index);
    }
    return runs
      .flatMap(([start, length, value]) => Array.from({ length }, (_, offset) => ({ position: start + offset, value })))
      .filter(({ position }) => !labeledIndices.has(this.#indices[position]));
  }
}
