// Run-length encodings of masks and edits. routes/review/encoding.py has the server's side, and the formats.

const BYTES_PER_RUN = 5;

/** Decode a mask of `voxelCount` voxels from the ArrayBuffer `buffer`. Returns its `values` and `voxelCounts`. */
export function decodeMask(buffer, voxelCount) {
  const runCount = buffer.byteLength / BYTES_PER_RUN;
  const runLengths = new Uint32Array(buffer, 0, runCount);
  const runValues = new Uint8Array(buffer, runLengths.byteLength);
  const values = new Uint8Array(voxelCount);
  const voxelCounts = new Array(256).fill(0);
  let start = 0;
  for (let run = 0; run < runCount; run++) {
    if (runValues[run]) values.fill(runValues[run], start, start + runLengths[run]);
    voxelCounts[runValues[run]] += runLengths[run];
    start += runLengths[run];
  }
  return { values, voxelCounts };
}

/** Encode the Uint8Array `values` as a Blob. */
export function encodeMask(values) {
  const runLengths = [];
  const runValues = [];
  let start = 0;
  while (start < values.length) {
    const value = values[start];
    let end = start + 1;
    while (end < values.length && values[end] === value) end++;
    runLengths.push(end - start);
    runValues.push(value);
    start = end;
  }
  return new Blob([Uint32Array.from(runLengths), Uint8Array.from(runValues)]);
}

/** Encode an edit, whose `indices` ascend, as a list of [start index, length, value]. */
export function encodeEdit({ indices, values }) {
  const runs = [];
  indices.forEach((index, position) => {
    const lastRun = runs.at(-1);
    if (lastRun && lastRun[0] + lastRun[1] === index && lastRun[2] === values[position]) lastRun[1]++;
    else runs.push([index, 1, values[position]]);
  });
  return runs;
}

/** Return the flat indices that the list `runs` of [start index, length, value] covers. */
export function decodeIndices(runs) {
  return runs.flatMap(([start, length]) => Array.from({ length }, (_, offset) => start + offset));
}
