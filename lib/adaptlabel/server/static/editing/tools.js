// The tools of the main view. Each works with the pointer, and with the keyboard at the crosshair.

import { postJson } from "../api.js";
import { BACKGROUND } from "../data/class_table.js";
import { findComponent } from "../data/components.js";
import { isInsideBox } from "../data/geometry.js";
import { createUniformEdit } from "../data/mask.js";
import { decodeIndices, encodeMask } from "../data/run_length.js";
import { formatCount } from "../dom.js";
import { showMessage } from "../notifications.js";
import { startCrosshairDrag } from "../viewer/pointer_input.js";
import { Memo } from "../viewer/slice_renderer.js";
import { computeBrushOffsets, createBrushPath, createPolygonPath, listPolygonVoxels } from "./shapes.js";
import { Stroke, isEditable } from "./stroke.js";

const MAX_BRUSH_DIAMETER = 51;
const SINGLE_VOXEL_BRUSH = [[0, 0, 0]];

export class Tools {
  /** One of "answer", "fix", "brush", "eraser", "outline", "relabel" and "navigate". */
  active = "answer";
  /** An odd number of voxels. */
  brushDiameter = 5;
  isSphereBrush = false;
  /** The (column, row) point under the pointer in the main view, or null. */
  hoverPoint = null;
  /** The outline that is being drawn: its `plane`, `sliceIndex` and `points`. */
  #outline = null;
  /** The drag in progress that changes the mask: `commit()` ends it, and the promise `ended` resolves then. */
  #drag = null;
  #brushMemo = new Memo();
  #brushPathMemo = new Memo();
  #app;

  constructor(app) {
    this.#app = app;
  }

  get hasBrush() {
    return this.active === "brush" || this.active === "eraser";
  }

  get isDragging() {
    return this.#drag !== null;
  }

  get hasOpenOutline() {
    return this.#outline !== null;
  }

  resizeBrush(stepCount) {
    this.brushDiameter = Math.max(1, Math.min(MAX_BRUSH_DIAMETER, this.brushDiameter + 2 * stepCount));
  }

  /** Start the active tool's gesture at the (column, row) point `point` of the main view. */
  startGesture(point) {
    const { viewer, questions } = this.#app;
    const voxel = this.#toVoxel(point);
    const isInQuestionBox = questions.current !== null && isInsideBox(voxel, questions.current.box);
    if (this.active === "navigate" || (this.active === "answer" && !isInQuestionBox)) {
      if (this.active === "answer") showMessage("To correct the mask outside the box, choose Fix (F) or Brush (B).");
      return startCrosshairDrag(viewer, viewer.mainViewport, point);
    }
    if (!this.#ensureEditable()) return null;
    if (this.active === "answer") return this.#startStroke(point, SINGLE_VOXEL_BRUSH, questions.current.box);
    if (this.hasBrush) return this.#startStroke(point, this.#getBrushOffsets(), this.#app.session.geometry.fullBox);
    if (this.active === "outline") return this.#startOutline(point);
    if (!isInsideBox(voxel, this.#app.session.geometry.fullBox)) return null;
    viewer.moveCrosshair(voxel, viewer.mainViewport);
    if (this.active === "fix") this.#fixRegion(voxel);
    else this.#relabelComponent(voxel);
    return null;
  }

  /** Use the active tool at the crosshair. The outline tool adds a corner. */
  applyAtCrosshair() {
    const { viewer } = this.#app;
    const point = viewer.mainViewport.plane.toPoint(viewer.crosshair);
    if (this.active !== "outline") this.startGesture(point)?.end?.();
    else if (this.#ensureEditable()) this.#addOutlinePoint(point);
  }

  fillOutline() {
    if (!this.#outline) return;
    const { plane, sliceIndex, points } = this.#outline;
    const { geometry } = this.#app.session;
    this.#outline = null;
    const voxels = listPolygonVoxels(geometry, plane, sliceIndex, points);
    this.#correct(
      "outline",
      voxels.map((voxel) => geometry.toIndex(voxel)),
    );
  }

  discardOutline() {
    this.#outline = null;
  }

  /** Store the stroke in progress, as if the pointer had been released. */
  commitStroke() {
    this.#drag?.commit();
  }

  async waitForStrokeEnd() {
    while (this.#drag) await this.#drag.ended;
  }

  /** Return the outline or the brush's shape to draw over `viewport`, or null. */
  getPath(viewport) {
    const { viewer } = this.#app;
    if (viewport !== viewer.mainViewport) return null;
    if (this.#outline) return viewport.plane === this.#outline.plane ? createPolygonPath(this.#outline.points) : null;
    if (!this.hasBrush) return null;
    const voxel = this.hoverPoint ? this.#toVoxel(this.hoverPoint) : viewer.crosshair;
    const offsets = this.#getBrushOffsets();
    const { x, y } = viewport.plane.toPoint(voxel);
    return this.#brushPathMemo.get([offsets, x, y], () => createBrushPath(viewport.plane, offsets, voxel));
  }

  /** The voxel under the pointer if that is inside the scan in the main view, and otherwise the crosshair. */
  get pointedVoxel() {
    const voxel = this.hoverPoint && this.#toVoxel(this.hoverPoint);
    return voxel && isInsideBox(voxel, this.#app.session.geometry.fullBox) ? voxel : this.#app.viewer.crosshair;
  }

  #getPaintValue() {
    return this.active === "eraser" ? BACKGROUND : this.#app.classes.selected.value;
  }

  #toVoxel(point) {
    const { mainViewport, crosshair } = this.#app.viewer;
    return mainViewport.plane.toVoxel(point, crosshair[mainViewport.plane.normalAxis]);
  }

  #getBrushOffsets() {
    const parameters = [
      this.#app.session.geometry,
      this.#app.viewer.mainViewport.plane,
      this.brushDiameter,
      this.isSphereBrush,
    ];
    return this.#brushMemo.get(parameters, () => computeBrushOffsets(...parameters));
  }

  /** Return whether the paint class may be used. Makes that class and the mask visible. */
  #ensureEditable() {
    const { classes, viewer } = this.#app;
    const paintClass = classes.get(this.#getPaintValue());
    if (!this.#app.ensureLease()) return false;
    if (paintClass.isLocked) {
      showMessage(`Nothing was changed, because ${paintClass.name} is locked.`);
      return false;
    }
    if (paintClass.isHidden) classes.setHidden(paintClass, false);
    if (viewer.layer === "none") viewer.layer = "mask";
    return true;
  }

  /** Return a gesture that calls `move(point)` until it is committed, and then `finish()` once. */
  #startDrag(move, finish) {
    let resolveEnded;
    const drag = { ended: new Promise((resolve) => (resolveEnded = resolve)) };
    drag.commit = () => {
      if (this.#drag !== drag) return;
      this.#drag = null;
      finish();
      resolveEnded();
    };
    this.#drag = drag;
    return { move: (point) => this.#drag === drag && move(point), end: drag.commit };
  }

  #startStroke(startPoint, offsets, box) {
    const { session, classes, viewer } = this.#app;
    const { plane } = viewer.mainViewport;
    const sliceIndex = viewer.crosshair[plane.normalAxis];
    const value = this.#getPaintValue();
    const stroke = new Stroke({ mask: session.mask, classes, plane, sliceIndex, offsets, value, box });
    const kind = this.active === "answer" ? "answer" : "correction";
    stroke.extendTo(startPoint);
    return this.#startDrag(
      (point) => stroke.extendTo(point),
      () => this.#performEdit({ description: "stroke", kind, edit: stroke.finish() }),
    );
  }

  #startOutline(startPoint) {
    this.#outline = null;
    this.#addOutlinePoint(startPoint);
    return this.#startDrag(
      (point) => this.#addOutlinePoint(point),
      () => this.fillOutline(),
    );
  }

  #addOutlinePoint(point) {
    const { mainViewport, crosshair } = this.#app.viewer;
    const { plane } = mainViewport;
    const sliceIndex = crosshair[plane.normalAxis];
    if (this.#outline?.plane !== plane || this.#outline.sliceIndex !== sliceIndex) {
      this.#outline = { plane, sliceIndex, points: [] };
    }
    this.#outline.points.push(point);
  }

  #relabelComponent(voxel) {
    const { mask, geometry } = this.#app.session;
    if (mask.getValue(voxel) === BACKGROUND || mask.getValue(voxel) === this.#getPaintValue()) {
      showMessage("Nothing was changed. Click a labeled region of another class than the selected one.");
      return;
    }
    this.#correct("relabeling", findComponent(mask, geometry.toIndex(voxel)).indices);
  }

  /** Have the server grow the click on the mask that is on screen, and label that region. */
  #fixRegion(voxel) {
    const { mask, geometry, query } = this.#app.session;
    const value = this.#getPaintValue();
    const index = geometry.toIndex(voxel);
    if (mask.values[index] === value) {
      showMessage(`That voxel is already ${this.#app.classes.selected.name}. Select the class that it should have.`);
      return;
    }
    if (this.#app.classes.isProtected(mask.values[index])) {
      showMessage("Nothing was changed, because that voxel's class is locked or hidden.");
      return;
    }
    this.#app.runExclusive("Finding the region…", async () => {
      await this.#app.outbox.flush();
      const { runs } = await postJson("region", { ...query, index, value }, encodeMask(mask.values));
      this.#correct("fix", decodeIndices(runs), createUniformEdit([index], value));
    });
  }

  #correct(description, indices, points) {
    const { session, classes } = this.#app;
    const value = this.#getPaintValue();
    const editableIndices = indices.filter((index) => isEditable(classes, session.mask.values[index], value));
    this.#performEdit({ description, kind: "correction", edit: createUniformEdit(editableIndices, value), points });
  }

  #performEdit(action) {
    const { indices, values } = action.edit;
    if (!indices.length) {
      showMessage("Nothing was changed: no voxel there can be given that class.");
      return;
    }
    const isPerformed = this.#app.perform(action);
    const className = this.#app.classes.get(values[0]).name;
    if (isPerformed) showMessage(`Labeled ${formatCount(indices.length, "voxel")} as ${className}.`);
  }
}
