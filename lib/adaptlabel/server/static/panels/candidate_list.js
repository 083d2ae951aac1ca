// The pictures of a question's candidate outlines, each a button.

import { createButton, createElement, getElement } from "../dom.js";
import { CLASS_KEY_COUNT, DIGIT_KEY_COUNT } from "../editing/questions.js";
import { createClassColorTable } from "../viewer/colors.js";
import { Memo, SliceBitmap, drawBox, drawLayers, strokePath, traceOutlines } from "../viewer/slice_renderer.js";

const MAX_FILL_OPACITY = 0.25;

const memo = new Memo();
const tiles = [];

/** Return the tile of alternative `alternativeIndex`, or of the mask as drawn if that is null. */
function createTile(app, alternativeIndex) {
  const isAsDrawn = alternativeIndex === null;
  const command = ({ questions }) => (isAsDrawn ? questions.agree() : questions.chooseOutline(alternativeIndex));
  const button = createButton("", () => app.runCommand(command));
  const canvas = createElement("canvas");
  const caption = createElement("span");
  const key = createElement("kbd", {}, isAsDrawn ? "Space" : CLASS_KEY_COUNT + alternativeIndex);
  button.append(canvas, createElement("span", { className: "tile-caption" }, key, caption));
  return { alternativeIndex, button, canvas, caption };
}

export function bindCandidateList(app) {
  const alternativeIndices = Array(DIGIT_KEY_COUNT - CLASS_KEY_COUNT).keys();
  tiles.push(...[null, ...alternativeIndices].map((alternativeIndex) => createTile(app, alternativeIndex)));
  getElement("candidates").append(...tiles.map(({ button }) => button));
}

/** Return what distinguishes the label values `values` from `drawnValues`, for the class `labelValue`. */
function describeAlternative(values, drawnValues, labelValue) {
  const [area, drawnArea] = [values, drawnValues].map((list) => list.filter((value) => value === labelValue).length);
  if (area === 0) return "None here";
  if (drawnArea === 0) return "Add";
  const percentage = Math.round((100 * (area - drawnArea)) / drawnArea);
  return `Area ${percentage < 0 ? "−" : "+"}${Math.abs(percentage)}%`;
}

/** The window of `outlines` in `plane`, as a small slice of its own. */
class WindowCrop {
  #offsets;

  constructor(outlines, plane) {
    const [low, high] = outlines.window;
    this.plane = plane;
    this.column = low[plane.columnAxis];
    this.row = low[plane.rowAxis];
    this.width = high[plane.columnAxis] - this.column + 1;
    this.height = high[plane.rowAxis] - this.row + 1;
    this.#offsets = outlines.voxels.map(
      (voxel) => (voxel[plane.rowAxis] - this.row) * this.width + voxel[plane.columnAxis] - this.column,
    );
  }

  /** Return `values`, one for each of the window's voxels, row by row. */
  arrange(values) {
    const slice = new Uint16Array(values.length);
    this.#offsets.forEach((offset, position) => (slice[offset] = values[position]));
    return slice;
  }

  /** Return the transform from the crop's (column, row) to the pixels of `canvas`, which the crop fits. */
  fitCanvas(canvas) {
    const { a, c, d } = this.plane.toMillimeters;
    const widthMm = Math.abs(a) * this.width + Math.abs(c) * this.height;
    const heightMm = Math.abs(d) * this.height;
    return new DOMMatrix()
      .translate(canvas.width / 2, canvas.height / 2)
      .scale(Math.min(canvas.width / widthMm, canvas.height / heightMm))
      .multiply(this.plane.toMillimeters)
      .translate(-this.width / 2, -this.height / 2);
  }
}

function drawTiles({ questions, session, classes, viewer }, imageSlice, grayTable) {
  const { outlines, current } = questions;
  const plane = session.geometry.questionPlane;
  const crop = new WindowCrop(outlines, plane);
  const { rowAxis, columnAxis, width } = plane;
  const codes = outlines.voxels.map((voxel) => imageSlice[voxel[rowAxis] * width + voxel[columnAxis]]);
  const image = { bitmap: new SliceBitmap(crop).update(crop.arrange(codes), grayTable) };
  const colorTable = createClassColorTable(classes);
  const drawnValues = outlines.getValues();
  const drawnRegion = crop.arrange(drawnValues.map((value) => value === outlines.labelValue));
  const drawnOutline = traceOutlines(drawnRegion, crop.width, crop.height).get(1);
  const layer = viewer.layer === "none" ? "none" : "mask";
  const style = { layer, maskStyle: viewer.maskStyle, opacity: Math.min(viewer.opacity, MAX_FILL_OPACITY), classes };

  for (const { alternativeIndex, canvas, caption } of tiles.slice(0, outlines.alternativeCount + 1)) {
    const isAsDrawn = alternativeIndex === null;
    const values = outlines.getValues(alternativeIndex);
    const labels = crop.arrange(values);
    const mask = {
      bitmap: new SliceBitmap(crop).update(labels, colorTable),
      outlines: traceOutlines(labels, crop.width, crop.height),
    };
    caption.textContent = isAsDrawn ? "As drawn" : describeAlternative(values, drawnValues, outlines.labelValue);
    canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
    canvas.height = Math.round(canvas.clientHeight * devicePixelRatio);
    const context = canvas.getContext("2d", { willReadFrequently: true });
    const transform = crop.fitCanvas(canvas);
    drawLayers(context, { image, mask }, transform, { ...style, outlineWidth: 1.5 });
    if (isAsDrawn) drawBox(context, current.box, plane, transform.translate(-crop.column, -crop.row), { width: 1 });
    else if (drawnOutline && layer === "mask") {
      strokePath(context, drawnOutline, transform, { color: "#fffa", width: 1, dash: [1, 3] });
    }
  }
  return true;
}

export function renderCandidateList(app) {
  const { questions, session, classes, viewer, tools } = app;
  const container = getElement("candidates");
  const outlines = tools.active === "answer" ? questions?.outlines : null;
  container.hidden = !outlines;
  if (!outlines) return;
  tiles.forEach(({ button }, tileIndex) => (button.hidden = tileIndex > outlines.alternativeCount));
  const { image, mask, geometry, undoStack } = session;
  const plane = geometry.questionPlane;
  const grayTable = viewer.getGrayTable(image.intensity);
  const content = [outlines, image, grayTable, mask, mask.version, undoStack.length, classes.visibilityVersion];
  const appearance = [viewer.layer, viewer.maskStyle, viewer.opacity, container.clientWidth, container.clientHeight];
  memo.get([...content, ...appearance], () => {
    const imageSlice = image.getSlice(plane, outlines.window[0][plane.normalAxis]);
    // The pictures of the previous question must not stand for this one's while its slice loads.
    container.classList.toggle("is-loading", imageSlice === null);
    return imageSlice && drawTiles(app, imageSlice, grayTable);
  });
}
