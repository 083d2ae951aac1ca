// A scan's voxel grid, and its three planes. A voxel is [i, j, k]; its flat index runs fastest along i.

const AXES = [0, 1, 2];
const AXIS_PERMUTATIONS = [
  [0, 1, 2],
  [0, 2, 1],
  [1, 0, 2],
  [1, 2, 0],
  [2, 0, 1],
  [2, 1, 0],
];
// For each RAS axis, the letters of its negative and its positive end.
const DIRECTION_LETTERS = ["LR", "PA", "IS"];
// An oblique direction gets a further letter for each component above this (about 15 degrees).
const MIN_LETTER_COMPONENT = 0.25;
// RAS axes of each plane. In the radiological convention, screen right and down are their negative directions.
const PLANE_WORLD_AXES = {
  axial: { column: 0, row: 1, normal: 2 },
  coronal: { column: 0, row: 2, normal: 1 },
  sagittal: { column: 1, row: 2, normal: 0 },
};

function computeDotProduct(first, second) {
  return first.reduce((sum, value, axis) => sum + value * second[axis], 0);
}

function scaleVector(vector, factor) {
  return vector.map((value) => value * factor);
}

function computeDeterminant([a, b, c]) {
  const crossProduct = [b[1] * c[2] - b[2] * c[1], b[2] * c[0] - b[0] * c[2], b[0] * c[1] - b[1] * c[0]];
  return computeDotProduct(a, crossProduct);
}

/** Return the anatomical letters of the unit vector `direction`, the largest component first. */
function formatDirection(direction) {
  const worldAxes = AXES.filter((axis) => Math.abs(direction[axis]) > MIN_LETTER_COMPONENT);
  worldAxes.sort((first, second) => Math.abs(direction[second]) - Math.abs(direction[first]));
  return worldAxes.map((axis) => DIRECTION_LETTERS[axis][direction[axis] > 0 ? 1 : 0]).join("");
}

/** Return the voxel axis that is closest to each RAS axis. No voxel axis is used twice. */
function matchAxes(directions) {
  const alignments = AXIS_PERMUTATIONS.map((voxelAxes) =>
    voxelAxes.reduce((sum, voxelAxis, worldAxis) => sum + Math.abs(directions[voxelAxis][worldAxis]), 0),
  );
  return AXIS_PERMUTATIONS[alignments.indexOf(Math.max(...alignments))];
}

/** The slices of the voxel grid that are closest to an anatomical plane. Nothing is resampled. */
class Plane {
  #strides;

  constructor(name, geometry, voxelAxes) {
    const worldAxes = PLANE_WORLD_AXES[name];
    this.name = name;
    this.columnAxis = voxelAxes[worldAxes.column];
    this.rowAxis = voxelAxes[worldAxes.row];
    this.normalAxis = voxelAxes[worldAxes.normal];
    this.width = geometry.shape[this.columnAxis];
    this.height = geometry.shape[this.rowAxis];
    this.sliceCount = geometry.shape[this.normalAxis];
    this.#strides = geometry.strides;

    this.columnSign = geometry.directions[this.columnAxis][worldAxes.column] > 0 ? -1 : 1;
    this.rowSign = geometry.directions[this.rowAxis][worldAxes.row] > 0 ? -1 : 1;
    const right = scaleVector(geometry.directions[this.columnAxis], this.columnSign);
    const down = scaleVector(geometry.directions[this.rowAxis], this.rowSign);
    this.markers = {
      left: formatDirection(scaleVector(right, -1)),
      right: formatDirection(right),
      top: formatDirection(scaleVector(down, -1)),
      bottom: formatDirection(down),
    };

    // The cosine is zero unless the grid is sheared, as by a tilted gantry.
    const cosine = computeDotProduct(right, down);
    const sine = Math.sqrt(1 - cosine ** 2);
    const columnStep = this.columnSign * geometry.spacing[this.columnAxis];
    const rowStep = this.rowSign * geometry.spacing[this.rowAxis];
    /** Maps (column, row) to millimeters right and down on the screen. */
    this.toMillimeters = new DOMMatrix([columnStep, 0, rowStep * cosine, rowStep * sine, 0, 0]);
  }

  /** Return the voxel that contains `point`, {x: column, y: row}, in slice `sliceIndex`. */
  toVoxel(point, sliceIndex) {
    const voxel = [0, 0, 0];
    voxel[this.columnAxis] = Math.floor(point.x);
    voxel[this.rowAxis] = Math.floor(point.y);
    voxel[this.normalAxis] = sliceIndex;
    return voxel;
  }

  /** Return the center of `voxel` as {x: column, y: row}. */
  toPoint(voxel) {
    return { x: voxel[this.columnAxis] + 0.5, y: voxel[this.rowAxis] + 0.5 };
  }

  /** Copy slice `sliceIndex` of the typed array `volume`, row by row. */
  extractSlice(volume, sliceIndex) {
    const { width, height } = this;
    const columnStride = this.#strides[this.columnAxis];
    const rowStride = this.#strides[this.rowAxis];
    const origin = sliceIndex * this.#strides[this.normalAxis];
    if (columnStride === 1 && rowStride === width) return volume.slice(origin, origin + width * height);
    const slice = new volume.constructor(width * height);
    for (let row = 0; row < height; row++) {
      const rowOrigin = origin + row * rowStride;
      for (let column = 0; column < width; column++) {
        slice[row * width + column] = volume[rowOrigin + column * columnStride];
      }
    }
    return slice;
  }
}

export class Geometry {
  /** `affine` maps voxel indices to RAS millimeters. Questions lie in slices normal to `sliceAxis`. */
  constructor(shape, affine, sliceAxis) {
    const axisVectors = AXES.map((axis) => AXES.map((worldAxis) => affine[worldAxis][axis]));
    this.shape = shape;
    this.strides = [1, shape[0], shape[0] * shape[1]];
    this.voxelCount = shape[0] * shape[1] * shape[2];
    this.spacing = axisVectors.map((vector) => Math.hypot(...vector));
    this.directions = axisVectors.map((vector, axis) => scaleVector(vector, 1 / this.spacing[axis]));
    this.voxelVolumeMl = Math.abs(computeDeterminant(axisVectors)) / 1000;
    const voxelAxes = matchAxes(this.directions);
    this.planes = Object.keys(PLANE_WORLD_AXES).map((name) => new Plane(name, this, voxelAxes));
    this.questionPlane = this.planes.find((plane) => plane.normalAxis === sliceAxis);
    this.fullBox = [[0, 0, 0], shape.map((size) => size - 1)];
  }

  toIndex(voxel) {
    return computeDotProduct(voxel, this.strides);
  }

  toVoxel(index) {
    return AXES.map((axis) => Math.floor(index / this.strides[axis]) % this.shape[axis]);
  }

  clamp(voxel) {
    return voxel.map((value, axis) => Math.max(0, Math.min(this.shape[axis] - 1, value)));
  }

  /** Return the box that extends `radii` voxels from `box` on each axis, clipped to the grid. */
  expandBox([low, high], radii) {
    const expandedLow = low.map((value, axis) => value - radii[axis]);
    const expandedHigh = high.map((value, axis) => value + radii[axis]);
    return [this.clamp(expandedLow), this.clamp(expandedHigh)];
  }
}

/** A box is [lowest voxel, highest voxel], both included. */
export function isInsideBox(voxel, [low, high]) {
  return AXES.every((axis) => voxel[axis] >= low[axis] && voxel[axis] <= high[axis]);
}

export function getBoxCenter([low, high]) {
  return low.map((value, axis) => Math.floor((value + high[axis]) / 2));
}

/** Return the voxels of a box in the order of their flat indices. */
export function listBoxVoxels([low, high]) {
  const voxels = [];
  for (let k = low[2]; k <= high[2]; k++) {
    for (let j = low[1]; j <= high[1]; j++) {
      for (let i = low[0]; i <= high[0]; i++) voxels.push([i, j, k]);
    }
  }
  return voxels;
}
