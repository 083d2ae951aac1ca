// One view of one plane, with its own zoom and pan.

import { createElement } from "../dom.js";
import { Memo, drawBox, drawLayers, strokePath } from "./slice_renderer.js";

const MARKER_SIDES = ["left", "right", "top", "bottom"];
const MIN_FIELD_OF_VIEW_MM = 4;
const MAX_FIELD_OF_VIEW_MM = 4000;
const CROSSHAIR_GAP_PIXELS = 12;
const SCALE_BAR_LENGTHS_MM = [200, 100, 50, 20, 10, 5, 2, 1, 0.5];

export class Viewport {
  plane = null;
  /** The point at the middle of the view, {x: column, y: row}. */
  #center = { x: 0, y: 0 };
  /** The width and height in millimeters that the view must contain. */
  #fieldOfView = { width: 1, height: 1 };
  #size = { width: 1, height: 1 };
  #sliceMemo = new Memo();
  #markMemo = new Memo();
  #sliceCanvas = createElement("canvas", { className: "slice" });
  #markCanvas = createElement("canvas");
  #caption = createElement("span", { className: "caption" });
  #scaleBar = createElement("span", { className: "scale-bar" });
  #markers = MARKER_SIDES.map((side) => createElement("span", { className: `marker ${side}` }));

  constructor(element, onResize) {
    this.element = element;
    element.prepend(this.#sliceCanvas, this.#markCanvas, this.#caption, this.#scaleBar, ...this.#markers);
    const observer = new ResizeObserver(() => {
      this.#size = { width: element.clientWidth, height: element.clientHeight };
      onResize();
    });
    observer.observe(element);
  }

  setPlane(plane) {
    this.plane = plane;
    MARKER_SIDES.forEach((side, index) => (this.#markers[index].textContent = plane.markers[side]));
  }

  /** CSS pixels per millimeter. */
  get scale() {
    return Math.min(this.#size.width / this.#fieldOfView.width, this.#size.height / this.#fieldOfView.height);
  }

  /** Maps (column, row) to CSS pixels from the view's top left corner. */
  get transform() {
    return new DOMMatrix()
      .translate(this.#size.width / 2, this.#size.height / 2)
      .scale(this.scale)
      .multiply(this.plane.toMillimeters)
      .translate(-this.#center.x, -this.#center.y);
  }

  /** Return the (column, row) point under a pointer event. */
  getEventPoint(event) {
    const { left, top } = this.#sliceCanvas.getBoundingClientRect();
    return this.transform.inverse().transformPoint({ x: event.clientX - left, y: event.clientY - top });
  }

  /** Zoom and pan so that `box`, enlarged by the factor `margin`, fills the view. */
  fitBox([low, high], margin) {
    const lowPoint = this.plane.toPoint(low);
    const highPoint = this.plane.toPoint(high);
    const columnCount = highPoint.x - lowPoint.x + 1;
    const rowCount = highPoint.y - lowPoint.y + 1;
    const { a, c, d } = this.plane.toMillimeters;
    this.#center = { x: (lowPoint.x + highPoint.x) / 2, y: (lowPoint.y + highPoint.y) / 2 };
    this.#fieldOfView = {
      width: margin * (Math.abs(a) * columnCount + Math.abs(c) * rowCount),
      height: margin * Math.abs(d) * rowCount,
    };
  }

  /** Magnify by `factor`. The (column, row) point `anchor` stays where it is on the screen. */
  zoom(factor, anchor) {
    const { width, height } = this.#fieldOfView;
    if (factor > 1 && Math.max(width, height) < MIN_FIELD_OF_VIEW_MM) return;
    if (factor < 1 && Math.max(width, height) > MAX_FIELD_OF_VIEW_MM) return;
    this.#fieldOfView = { width: width / factor, height: height / factor };
    this.#center = {
      x: anchor.x + (this.#center.x - anchor.x) / factor,
      y: anchor.y + (this.#center.y - anchor.y) / factor,
    };
  }

  /** Pan so that the (column, row) point `source` moves to the screen position of `target`. */
  pan(source, target) {
    this.#center = { x: this.#center.x + source.x - target.x, y: this.#center.y + source.y - target.y };
  }

  centerOn(voxel) {
    this.#center = this.plane.toPoint(voxel);
  }

  /** Whether the projection of `voxel` onto the plane lies inside the view. */
  contains(voxel) {
    const { x, y } = this.transform.transformPoint(this.plane.toPoint(voxel));
    return x >= 0 && y >= 0 && x <= this.#size.width && y <= this.#size.height;
  }

  /** Draw the crosshair's slice of `scene` with the SliceRenderer `renderer`, and `toolPath` over it if there is one. */
  render(scene, renderer, toolPath) {
    const sliceIndex = scene.crosshair[this.plane.normalAxis];
    const transform = new DOMMatrix().scale(devicePixelRatio).multiply(this.transform);
    const layers = renderer.getLayers(scene, sliceIndex);
    const viewKey = [
      this.plane.name,
      transform,
      this.#size.width,
      this.#size.height,
      scene.layer,
      scene.maskStyle,
      scene.opacity,
    ].join();
    this.#sliceMemo.get([viewKey, layers.image, layers.mask, layers.overlay], () => {
      drawLayers(this.#getContext(this.#sliceCanvas), layers, transform, scene);
      this.#renderLabels(sliceIndex, layers.image !== null);
    });
    const { x, y } = this.plane.toPoint(scene.crosshair);
    const markDependencies = [
      viewKey,
      x,
      y,
      scene.hasCrosshair,
      scene.questionBox,
      scene.questionBox && sliceIndex,
      toolPath,
    ];
    this.#markMemo.get(markDependencies, () => this.#drawMarks(scene, sliceIndex, transform, toolPath));
  }

  #drawMarks(scene, sliceIndex, transform, toolPath) {
    const context = this.#getContext(this.#markCanvas);
    context.clearRect(0, 0, context.canvas.width, context.canvas.height);
    if (scene.hasCrosshair) this.#drawCrosshair(context, scene, transform);
    if (scene.questionBox) this.#drawQuestionBox(context, scene.questionBox, sliceIndex, transform);
    if (toolPath) {
      strokePath(context, toolPath, transform, { color: "#000a", width: 3 });
      strokePath(context, toolPath, transform, { color: "#fff", width: 1.2 });
    }
  }

  #getContext(canvas) {
    const width = Math.round(this.#size.width * devicePixelRatio);
    const height = Math.round(this.#size.height * devicePixelRatio);
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    // The bitmaps are made on the CPU. Without a GPU, as over remote desktop, an accelerated canvas is far slower.
    return canvas.getContext("2d", { willReadFrequently: true, alpha: canvas !== this.#sliceCanvas });
  }

  #renderLabels(sliceIndex, isLoaded) {
    const caption = `${this.plane.name} ${sliceIndex + 1}/${this.plane.sliceCount}`;
    this.#caption.textContent = isLoaded ? caption : `${caption} (loading)`;
    const maxLength = this.#size.width / 4 / this.scale;
    const length = SCALE_BAR_LENGTHS_MM.find((candidate) => candidate <= maxLength) ?? SCALE_BAR_LENGTHS_MM.at(-1);
    this.#scaleBar.textContent = `${length} mm`;
    this.#scaleBar.style.width = `${length * this.scale}px`;
  }

  #drawCrosshair(context, { crosshair }, transform) {
    const { x, y } = transform.transformPoint(this.plane.toPoint(crosshair));
    const gap = CROSSHAIR_GAP_PIXELS * devicePixelRatio;
    const { width, height } = context.canvas;
    const horizontalLines = `M0 ${y} H${x - gap} M${x + gap} ${y} H${width}`;
    const verticalLines = `M${x} 0 V${y - gap} M${x} ${y + gap} V${height}`;
    strokePath(context, new Path2D(`${horizontalLines} ${verticalLines}`), new DOMMatrix(), {
      color: "#8fd3ff80",
      width: 1,
    });
  }

  #drawQuestionBox(context, box, sliceIndex, transform) {
    const [low, high] = box;
    const { normalAxis } = this.plane;
    const isInSlice = sliceIndex >= low[normalAxis] && sliceIndex <= high[normalAxis];
    drawBox(context, box, this.plane, transform, { width: 2.5, dash: isInSlice ? [] : [4, 4] });
  }
}
