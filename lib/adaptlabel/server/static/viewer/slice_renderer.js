// Draws one slice: the image, the mask's fill and outlines, and a heat map or the changes.

import { ChangeKind } from "../data/mask.js";
import { CHANGE_TABLE, HEATMAP_TABLE, QUESTION_COLOR, createClassColorTable } from "./colors.js";

/** Keeps one computed value until any of its dependencies changes. Null is never kept. */
export class Memo {
  #dependencies = [];
  #value = null;

  get(dependencies, compute) {
    const isCurrent = dependencies.every((dependency, index) => dependency === this.#dependencies[index]);
    if (!isCurrent || this.#value === null) {
      this.#value = compute();
      this.#dependencies = dependencies;
    }
    return this.#value;
  }
}

/** Return a Path2D for each non-zero value in `slice`, along its voxels' edges in (column, row) coordinates. */
export function traceOutlines(slice, width, height) {
  const paths = new Map();

  function addSegment(value, ...coordinates) {
    if (value === 0) return;
    if (!paths.has(value)) paths.set(value, new Path2D());
    paths.get(value).moveTo(coordinates[0], coordinates[1]);
    paths.get(value).lineTo(coordinates[2], coordinates[3]);
  }

  // An edge between two classes is drawn once, in the color of the higher value. Collinear edges are merged.
  function traceEdges(lineCount, lineStride, length, step, addEdge) {
    for (let line = 0; line <= lineCount; line++) {
      let runValue = 0;
      let runStart = 0;
      for (let position = 0; position < length; position++) {
        const index = line * lineStride + position * step;
        const before = line > 0 ? slice[index - lineStride] : 0;
        const after = line < lineCount ? slice[index] : 0;
        const value = before === after ? 0 : Math.max(before, after);
        if (value === runValue) continue;
        addEdge(runValue, line, runStart, position);
        runValue = value;
        runStart = position;
      }
      addEdge(runValue, line, runStart, length);
    }
  }

  traceEdges(height, width, width, 1, (value, row, start, end) => addSegment(value, start, row, end, row));
  traceEdges(width, 1, height, width, (value, column, start, end) => addSegment(value, column, start, column, end));
  return paths;
}

/** A bitmap of one slice of `plane`, or of anything else with a `width` and a `height`. */
export class SliceBitmap {
  #context;
  #imageData;

  constructor(plane) {
    this.#context = new OffscreenCanvas(plane.width, plane.height).getContext("2d", { willReadFrequently: true });
    this.#imageData = new ImageData(plane.width, plane.height);
  }

  /** Set each pixel to the entry of `colorTable` for its value in `slice`, and return the canvas. */
  update(slice, colorTable) {
    const pixels = new Uint32Array(this.#imageData.data.buffer);
    for (let index = 0; index < pixels.length; index++) pixels[index] = colorTable[slice[index]];
    this.#context.putImageData(this.#imageData, 0, 0);
    return this.#context.canvas;
  }
}

/** Renders the slices of one plane. Viewports that show the same plane share its bitmaps. */
export class SliceRenderer {
  #plane;
  #bitmaps;
  #memos = { image: new Memo(), mask: new Memo(), overlay: new Memo() };

  constructor(plane) {
    this.#plane = plane;
    this.#bitmaps = { image: new SliceBitmap(plane), mask: new SliceBitmap(plane), overlay: new SliceBitmap(plane) };
  }

  /**
   * Return the layers of slice `sliceIndex`. Each stays the same object until its content changes.
   * `image` is null while the slice is loading, and `overlay` if there is none.
   */
  getLayers(scene, sliceIndex) {
    const { image, grayTable, mask, classes, overlay } = scene;
    const maskDependencies = [
      sliceIndex,
      mask,
      mask.getSliceVersion(this.#plane, sliceIndex),
      classes.visibilityVersion,
    ];
    return {
      image: this.#memos.image.get([sliceIndex, image, grayTable], () => this.#renderImage(scene, sliceIndex)),
      mask: this.#memos.mask.get(maskDependencies, () => this.#renderMask(scene, sliceIndex)),
      overlay: overlay && this.#memos.overlay.get([sliceIndex, overlay], () => this.#renderOverlay(scene, sliceIndex)),
    };
  }

  #renderImage({ image, grayTable }, sliceIndex) {
    const slice = image.getSlice(this.#plane, sliceIndex);
    return slice && { bitmap: this.#bitmaps.image.update(slice, grayTable) };
  }

  #renderMask({ mask, classes }, sliceIndex) {
    const slice = this.#plane.extractSlice(mask.values, sliceIndex);
    const colorTable = createClassColorTable(classes);
    if (classes.foreground.some(({ isHidden }) => isHidden)) {
      for (let index = 0; index < slice.length; index++) {
        if (colorTable[slice[index]] === 0) slice[index] = 0;
      }
    }
    const outlines = traceOutlines(slice, this.#plane.width, this.#plane.height);
    return { bitmap: this.#bitmaps.mask.update(slice, colorTable), outlines };
  }

  #renderOverlay({ overlay, layer }, sliceIndex) {
    const slice = this.#plane.extractSlice(overlay, sliceIndex);
    if (layer !== "changes") return { bitmap: this.#bitmaps.overlay.update(slice, HEATMAP_TABLE) };
    const removedOutline = traceOutlines(slice, this.#plane.width, this.#plane.height).get(ChangeKind.REMOVED);
    return { bitmap: this.#bitmaps.overlay.update(slice, CHANGE_TABLE), removedOutline };
  }
}

/** Stroke `path` after mapping it by `transform`, so that the line's width does not depend on the zoom. */
export function strokePath(context, path, transform, { color, width, dash = [] }) {
  const screenPath = new Path2D();
  screenPath.addPath(path, transform);
  context.strokeStyle = color;
  context.lineWidth = width * devicePixelRatio;
  context.setLineDash(dash.map((length) => length * devicePixelRatio));
  context.stroke(screenPath);
}

/** Draw a question's box in `plane`. `transform` maps (column, row) to the canvas's pixels. */
export function drawBox(context, [low, high], { columnAxis, rowAxis }, transform, { width, dash }) {
  const path = new Path2D();
  path.rect(low[columnAxis], low[rowAxis], high[columnAxis] - low[columnAxis] + 1, high[rowAxis] - low[rowAxis] + 1);
  strokePath(context, path, transform, { color: "#000", width: 1.8 * width, dash });
  strokePath(context, path, transform, { color: QUESTION_COLOR, width, dash });
}

/** Draw `layers`, as from `SliceRenderer.getLayers`. `transform` maps (column, row) to the canvas's pixels. */
export function drawLayers(context, layers, transform, { layer, maskStyle, opacity, classes, outlineWidth = 1 }) {
  function drawBitmap({ bitmap }, isSmooth, alpha) {
    context.save();
    context.setTransform(transform);
    context.imageSmoothingEnabled = isSmooth;
    context.globalAlpha = alpha;
    context.drawImage(bitmap, 0, 0);
    context.restore();
  }

  context.fillRect(0, 0, context.canvas.width, context.canvas.height);
  if (!layers.image) return;
  drawBitmap(layers.image, true, 1);
  if (layer === "none") return;
  if (layer === "mask" && maskStyle !== "outline") drawBitmap(layers.mask, false, opacity);
  if (layers.overlay) drawBitmap(layers.overlay, layer !== "changes", 1);
  if (layer !== "mask" || maskStyle !== "fill") {
    const isMagnified = Math.abs(transform.a) > 8 * devicePixelRatio;
    const width = isMagnified ? 2 : outlineWidth;
    for (const [value, path] of layers.mask.outlines) {
      strokePath(context, path, transform, { color: `rgb(${classes.get(value).color})`, width });
    }
  }
  if (layers.overlay?.removedOutline) {
    strokePath(context, layers.overlay.removedOutline, transform, { color: "#fff", width: 1.5, dash: [3, 3] });
  }
}
