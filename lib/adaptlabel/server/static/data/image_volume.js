// A scan's intensities as 16-bit codes. Slices are fetched one by one until the whole volume has arrived.

import { getBuffer, sendRequest } from "../api.js";

const MAX_CACHED_SLICE_COUNT = 64;

export class ImageVolume {
  #query;
  #geometry;
  #onLoad;
  #codes = null;
  #isLoading = false;
  #slices = new Map();
  #loadingPlanes = new Set();
  #abortController = new AbortController();

  /**
   * @param {object} query Identifies the scan in requests.
   * @param {object} intensity The channel's `offset` and `scale` (intensity = offset + scale * code) and `window`.
   * @param {function} onLoad Called whenever more voxels are available.
   */
  constructor({ query, channel, intensity, geometry, onLoad }) {
    this.channel = channel;
    this.intensity = intensity;
    this.#query = { ...query, channel, offset: intensity.offset, scale: intensity.scale };
    this.#geometry = geometry;
    this.#onLoad = onLoad;
  }

  get isComplete() {
    return this.#codes !== null;
  }

  hasSlice(plane, sliceIndex) {
    return this.isComplete || this.#slices.has(`${plane.name}/${sliceIndex}`);
  }

  /** Return the codes of a slice row by row. If they have not arrived, request them and return null. */
  getSlice(plane, sliceIndex) {
    if (this.#codes) return plane.extractSlice(this.#codes, sliceIndex);
    const slice = this.#slices.get(`${plane.name}/${sliceIndex}`);
    // One request a plane at a time, so that fast scrolling builds no backlog.
    if (!slice && !this.#loadingPlanes.has(plane)) {
      this.#loadingPlanes.add(plane);
      this.loadSlice(plane, sliceIndex)
        .finally(() => this.#loadingPlanes.delete(plane))
        .then(this.#onLoad, () => {});
    }
    return slice ?? null;
  }

  /** Return the intensity of `voxel`, or null until the whole volume has arrived. */
  getIntensity(voxel) {
    if (!this.#codes) return null;
    return this.intensity.offset + this.intensity.scale * this.#codes[this.#geometry.toIndex(voxel)];
  }

  async loadSlice(plane, sliceIndex) {
    const query = { ...this.#query, column_axis: plane.columnAxis, row_axis: plane.rowAxis, index: sliceIndex };
    const buffer = await getBuffer("slice", query, { signal: this.#abortController.signal });
    this.#slices.set(`${plane.name}/${sliceIndex}`, new Uint16Array(buffer));
    if (this.#slices.size > MAX_CACHED_SLICE_COUNT) this.#slices.delete(this.#slices.keys().next().value);
  }

  /** Stream the whole volume, unless it is complete or loading. After a failure, slices are still served singly. */
  async loadVolume() {
    if (this.#codes || this.#isLoading) return;
    this.#isLoading = true;
    try {
      const bytes = new Uint8Array(2 * this.#geometry.voxelCount);
      const response = await sendRequest("GET", "voxels", this.#query, { signal: this.#abortController.signal });
      const reader = response.body.getReader();
      let byteCount = 0;
      for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
        bytes.set(chunk.value, byteCount);
        byteCount += chunk.value.length;
      }
      if (byteCount !== bytes.length) throw new Error(`Expected ${bytes.length} bytes, got ${byteCount}.`);
      this.#codes = new Uint16Array(bytes.buffer);
      this.#slices.clear();
      this.#onLoad();
    } catch (error) {
      console.warn("The volume was not loaded.", error);
    }
    this.#isLoading = false;
  }

  close() {
    this.#abortController.abort();
  }
}
