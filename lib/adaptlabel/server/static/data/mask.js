// The mask on screen. An edit is {indices, values}: ascending flat voxel indices, and the label value of each.

export const ChangeKind = { ADDED: 1, REMOVED: 2, RELABELED: 3 };

/** Return the edit that sets all of `indices` to `value`. */
export function createUniformEdit(indices, value) {
  return { indices: Uint32Array.from(indices).sort(), values: new Uint8Array(indices.length).fill(value) };
}

export class Mask {
  /** Increases with every change. */
  version = 0;
  #sliceVersions;

  /** `values` has one label value a voxel, and `voxelCounts` the number of voxels of each label value. */
  constructor(geometry, { values, voxelCounts }) {
    this.geometry = geometry;
    this.values = values;
    this.voxelCounts = voxelCounts;
    this.#sliceVersions = geometry.shape.map((size) => new Uint32Array(size));
  }

  getValue(voxel) {
    return this.values[this.geometry.toIndex(voxel)];
  }

  /** Return a number that changes whenever slice `sliceIndex` of `plane` does. */
  getSliceVersion(plane, sliceIndex) {
    return this.#sliceVersions[plane.normalAxis][sliceIndex];
  }

  setValue(index, value) {
    const previousValue = this.values[index];
    if (previousValue === value) return;
    const { shape, strides } = this.geometry;
    this.values[index] = value;
    this.voxelCounts[previousValue]--;
    this.voxelCounts[value]++;
    this.version++;
    this.#sliceVersions[0][index % shape[0]]++;
    this.#sliceVersions[1][Math.floor(index / strides[1]) % shape[1]]++;
    this.#sliceVersions[2][Math.floor(index / strides[2])]++;
  }

  /** Apply `edit`, and return the values that its voxels had before. */
  applyEdit({ indices, values }) {
    const previousValues = new Uint8Array(indices.length);
    indices.forEach((index, position) => {
      previousValues[position] = this.values[index];
      this.setValue(index, values[position]);
    });
    return previousValues;
  }

  /** Restore `previousValues` in the voxels of `edit` that still have the edit's value. */
  revertEdit({ indices, values }, previousValues) {
    indices.forEach((index, position) => {
      if (this.values[index] === values[position]) this.setValue(index, previousValues[position]);
    });
  }

  /** Return the ascending flat indices of the voxels that have the foreground label `value`. */
  findIndices(value) {
    const indices = new Uint32Array(this.voxelCounts[value]);
    let index = -1;
    for (let position = 0; position < indices.length; position++) {
      index = this.values.indexOf(value, index + 1);
      indices[position] = index;
    }
    return indices;
  }

  /** Return the ChangeKind of each voxel since `previousMask` as `kinds`, and the `voxelCounts` by kind. */
  computeChanges(previousMask) {
    const values = this.values;
    const previousValues = previousMask.values;
    const kinds = new Uint8Array(values.length);
    const voxelCounts = [0, 0, 0, 0];
    for (let index = 0; index < values.length; index++) {
      if (values[index] === previousValues[index]) continue;
      let kind = ChangeKind.RELABELED;
      if (previousValues[index] === 0) kind = ChangeKind.ADDED;
      if (values[index] === 0) kind = ChangeKind.REMOVED;
      kinds[index] = kind;
      voxelCounts[kind]++;
    }
    return { kinds, voxelCounts, isEmpty: !voxelCounts.some(Boolean) };
  }
}
