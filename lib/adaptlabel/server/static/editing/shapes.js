// The voxels that a brush, an outline or a border move covers.

import { listBoxVoxels } from "../data/geometry.js";

/**
 * Return the voxel offsets that a brush covers. It is round in millimeters.
 * @param {number} diameter In voxels of the plane's finer axis.
 * @param {boolean} isSphere Whether the brush reaches into neighboring slices.
 */
export function computeBrushOffsets(geometry, plane, diameter, isSphere) {
  const radiusMm = (diameter / 2) * Math.min(geometry.spacing[plane.columnAxis], geometry.spacing[plane.rowAxis]);
  const radii = geometry.spacing.map((size) => Math.floor(radiusMm / size));
  if (!isSphere) radii[plane.normalAxis] = 0;
  const offsets = listBoxVoxels([radii.map((radius) => 0 - radius), radii]);
  return offsets.filter(
    (offset) => Math.hypot(...offset.map((step, axis) => step * geometry.spacing[axis])) <= radiusMm,
  );
}

/** Return the outline of a brush with `offsets` at `voxel`, in (column, row) coordinates of `plane`. */
export function createBrushPath(plane, offsets, voxel) {
  const halfWidths = new Map();
  for (const offset of offsets) {
    const row = offset[plane.rowAxis];
    halfWidths.set(row, Math.max(halfWidths.get(row) ?? 0, offset[plane.columnAxis] + 0.5));
  }
  const center = plane.toPoint(voxel);
  const path = new Path2D();
  for (const side of [1, -1]) {
    for (const row of [...halfWidths.keys()].sort((first, second) => side * (first - second))) {
      path.lineTo(center.x + side * halfWidths.get(row), center.y + row - side * 0.5);
      path.lineTo(center.x + side * halfWidths.get(row), center.y + row + side * 0.5);
    }
  }
  path.closePath();
  return path;
}

/** Return points from `start` to `end`, both included, at most one voxel apart. */
export function interpolateLine(start, end) {
  const stepCount = Math.max(1, Math.ceil(Math.hypot(end.x - start.x, end.y - start.y)));
  return Array.from({ length: stepCount + 1 }, (_, step) => ({
    x: start.x + ((end.x - start.x) * step) / stepCount,
    y: start.y + ((end.y - start.y) * step) / stepCount,
  }));
}

export function createPolygonPath(points) {
  const path = new Path2D();
  for (const { x, y } of points) path.lineTo(x, y);
  path.closePath();
  return path;
}

/** Return the voxels of slice `sliceIndex` whose centers lie inside the polygon `points`. */
export function listPolygonVoxels(geometry, plane, sliceIndex, points) {
  const columns = points.map(({ x }) => x);
  const rows = points.map(({ y }) => y);
  const low = plane.toVoxel({ x: Math.min(...columns), y: Math.min(...rows) }, sliceIndex);
  const high = plane.toVoxel({ x: Math.max(...columns), y: Math.max(...rows) }, sliceIndex);
  const context = new OffscreenCanvas(1, 1).getContext("2d");
  const path = createPolygonPath(points);
  return listBoxVoxels([geometry.clamp(low), geometry.clamp(high)]).filter((voxel) => {
    const { x, y } = plane.toPoint(voxel);
    return context.isPointInPath(path, x, y);
  });
}

/**
 * Return the label value of each voxel of `box` after the border of class `value` has moved by one voxel in `plane`.
 * A voxel that leaves the class gets the value of its neighbor outside the class.
 */
export function computeBorderMove(mask, plane, box, value, isOutward) {
  return listBoxVoxels(box).map((voxel) => {
    const neighborValues = [plane.columnAxis, plane.rowAxis].flatMap((axis) =>
      [-1, 1].map((step) => mask.getValue(mask.geometry.clamp(voxel.with(axis, voxel[axis] + step)))),
    );
    const currentValue = mask.getValue(voxel);
    if (isOutward) return neighborValues.includes(value) ? value : currentValue;
    if (currentValue !== value) return currentValue;
    return neighborValues.find((neighborValue) => neighborValue !== value) ?? value;
  });
}
