// Connected components of a mask. Voxels are connected if they share a face.

/** Return the flat `indices` and the bounding `box` of the component at `seedIndex`, and mark it in `visited`. */
export function findComponent(mask, seedIndex, visited = new Uint8Array(mask.values.length)) {
  const { values, geometry } = mask;
  const { shape, strides } = geometry;
  const low = geometry.toVoxel(seedIndex);
  const high = [...low];
  const indices = [seedIndex];
  visited[seedIndex] = 1;

  function visit(index) {
    if (visited[index] || values[index] !== values[seedIndex]) return;
    visited[index] = 1;
    indices.push(index);
  }

  // The loop also covers the indices that `visit` appends.
  for (const index of indices) {
    for (let axis = 0; axis < 3; axis++) {
      const coordinate = Math.floor(index / strides[axis]) % shape[axis];
      low[axis] = Math.min(low[axis], coordinate);
      high[axis] = Math.max(high[axis], coordinate);
      if (coordinate > 0) visit(index - strides[axis]);
      if (coordinate < shape[axis] - 1) visit(index + strides[axis]);
    }
  }
  return { indices, box: [low, high] };
}

/** Return the components of the foreground label `value`, largest first. Each has a `voxel` that lies inside it. */
export function listComponents(mask, value) {
  const visited = new Uint8Array(mask.values.length);
  const components = [];
  for (const seedIndex of mask.findIndices(value)) {
    if (visited[seedIndex]) continue;
    const { indices, box } = findComponent(mask, seedIndex, visited);
    components.push({ voxelCount: indices.length, box, voxel: findCentralVoxel(mask.geometry, indices, box) });
  }
  return components.sort((first, second) => second.voxelCount - first.voxelCount);
}

/** Return the voxel that is closest to the center of `box`, among a sample of about 1,000 of `indices`. */
function findCentralVoxel(geometry, indices, [low, high]) {
  const step = Math.ceil(indices.length / 1000);
  const voxels = indices.filter((_, position) => position % step === 0).map((index) => geometry.toVoxel(index));
  const distances = voxels.map((voxel) => {
    const offsets = voxel.map((value, axis) => (value - (low[axis] + high[axis]) / 2) * geometry.spacing[axis]);
    return Math.hypot(...offsets);
  });
  return voxels[distances.indexOf(Math.min(...distances))];
}
