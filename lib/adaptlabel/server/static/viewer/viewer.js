// The main view and the three plane views, linked by one crosshair.

import { getBoxCenter } from "../data/geometry.js";
import { getElement } from "../dom.js";
import { createGrayTable } from "./colors.js";
import { Memo, SliceRenderer } from "./slice_renderer.js";
import { Viewport } from "./viewport.js";

const TARGET_MARGIN = 1.1;
// A small target is shown with this many voxels of the finest axis around it.
const CONTEXT_VOXEL_COUNT = 14;

export class Viewer {
  crosshair = [0, 0, 0];
  /** The display window, in intensity units. */
  window = { level: 0, width: 1 };
  /** One of "mask", "changes", "uncertainty", "saliency" and "none". */
  layer = "mask";
  /** One of "both", "outline" and "fill". */
  maskStyle = "both";
  opacity = 0.25;
  #geometry = null;
  #targetBox = null;
  #renderers = new Map();
  #grayTableMemo = new Memo();

  constructor(onResize) {
    this.mainViewport = new Viewport(getElement("main-view"), onResize);
    this.planeViewports = [...getElement("plane-views").children].map((element) => new Viewport(element, onResize));
    this.viewports = [this.mainViewport, ...this.planeViewports];
  }

  /** Show a scan with `geometry`, zoomed on `targetBox`. */
  open(geometry, targetBox) {
    this.#geometry = geometry;
    this.#targetBox = targetBox;
    this.#renderers = new Map(geometry.planes.map((plane) => [plane, new SliceRenderer(plane)]));
    this.planeViewports.forEach((viewport, index) => viewport.setPlane(geometry.planes[index]));
    this.mainViewport.setPlane(geometry.questionPlane);
    this.crosshair = getBoxCenter(targetBox);
    this.fitTarget();
  }

  /** Fit all views to the mask's bounding box. */
  fitTarget() {
    for (const viewport of this.viewports) viewport.fitBox(this.#addContext(this.#targetBox), TARGET_MARGIN);
  }

  fitScan() {
    for (const viewport of this.viewports) viewport.fitBox(this.#geometry.fullBox, 1);
  }

  /** Move the crosshair to `voxel`, and zoom the main view on `box`. */
  focusOn(voxel, box, plane = this.mainViewport.plane) {
    this.mainViewport.setPlane(plane);
    this.mainViewport.fitBox(this.#addContext(box), 1);
    this.mainViewport.centerOn(getBoxCenter(box));
    this.moveCrosshair(voxel);
  }

  setMainPlane(plane) {
    this.mainViewport.setPlane(plane);
    this.mainViewport.centerOn(this.crosshair);
  }

  showNextPlane() {
    const { planes } = this.#geometry;
    this.setMainPlane(planes[(planes.indexOf(this.mainViewport.plane) + 1) % planes.length]);
  }

  /** Move the crosshair to `voxel`. Every view but `sourceViewport` pans if it must. */
  moveCrosshair(voxel, sourceViewport = null) {
    this.crosshair = this.#geometry.clamp(voxel);
    for (const viewport of this.viewports) {
      if (viewport !== sourceViewport && !viewport.contains(this.crosshair)) viewport.centerOn(this.crosshair);
    }
  }

  /** Move the crosshair by a number of voxels to the right and down in the main view. */
  stepCrosshair(rightStep, downStep) {
    const { columnAxis, rowAxis, columnSign, rowSign } = this.mainViewport.plane;
    const voxel = [...this.crosshair];
    voxel[columnAxis] += columnSign * rightStep;
    voxel[rowAxis] += rowSign * downStep;
    this.moveCrosshair(voxel);
  }

  setSlice(plane, sliceIndex) {
    this.crosshair = this.#geometry.clamp(this.crosshair.with(plane.normalAxis, sliceIndex));
  }

  scroll(plane, sliceStep) {
    this.setSlice(plane, this.crosshair[plane.normalAxis] + sliceStep);
  }

  zoom(factor) {
    this.mainViewport.zoom(factor, this.mainViewport.plane.toPoint(this.crosshair));
  }

  /** Shift the level by `levelFraction` of the width, and multiply the width by `widthFactor`. */
  adjustWindow(levelFraction, widthFactor) {
    const { level, width } = this.window;
    this.window = { level: level + levelFraction * width, width: width * widthFactor };
  }

  /** Return the gray pixel of each code of an image with the scaling `intensity`, under the display window. */
  getGrayTable(intensity) {
    return this.#grayTableMemo.get([intensity, this.window], () => createGrayTable(intensity, this.window));
  }

  /** Draw `content`: the `image`, `mask`, `classes`, `overlay` and `questionBox`. */
  render(content, getToolPath) {
    const grayTable = this.getGrayTable(content.image.intensity);
    const { crosshair, layer, maskStyle, opacity } = this;
    const scene = { ...content, grayTable, crosshair, layer, maskStyle, opacity };
    for (const viewport of this.viewports) {
      // In the main view, the crosshair would cover the voxels in question.
      const hasCrosshair = viewport !== this.mainViewport || !content.questionBox;
      viewport.render({ ...scene, hasCrosshair }, this.#renderers.get(viewport.plane), getToolPath(viewport));
    }
    for (const { element, plane } of this.planeViewports) {
      element.classList.toggle("is-main-plane", plane === this.mainViewport.plane);
    }
  }

  #addContext(box) {
    const { spacing } = this.#geometry;
    const radiusMm = CONTEXT_VOXEL_COUNT * Math.min(...spacing);
    return this.#geometry.expandBox(
      box,
      spacing.map((size) => Math.round(radiusMm / size)),
    );
  }
}
