// The queue of questions, and the ways to answer one. A question is {center, box, outlines}.

import { BACKGROUND } from "../data/class_table.js";
import { isInsideBox, listBoxVoxels } from "../data/geometry.js";
import { createUniformEdit } from "../data/mask.js";
import { showMessage } from "../notifications.js";
import { CandidateOutlines } from "./candidate_outlines.js";
import { computeBorderMove } from "./shapes.js";

// The number of answers from which the model learns at a time.
const ROUND_SIZE = 16;
// With this many questions left, more are fetched.
const MIN_QUEUE_LENGTH = 5;
export const DIGIT_KEY_COUNT = 10;
// While a question has candidate outlines, the digits from this one on choose those.
export const CLASS_KEY_COUNT = 5;
const NEIGHBORHOOD_RADIUS = 16;

export class QuestionQueue {
  /** The question on screen, or null. */
  current = null;
  /** Its CandidateOutlines, or null. */
  outlines = null;
  #queue;
  #unscheduledCount = 0;
  #nearbyValues = [];
  #app;
  #session;

  constructor(app, session) {
    this.#app = app;
    this.#session = session;
    this.#queue = session.info.questions;
  }

  get answeredCount() {
    return this.#listFinishingActions().length - this.skippedCount;
  }

  get skippedCount() {
    return this.#listFinishingActions().filter((action) => action.kind === "skip").length;
  }

  /** The class whose border Grow and Shrink move: the selected one if it is at the box, else the commonest there. */
  get borderClass() {
    const { classes } = this.#app;
    const { borderValues } = this.current;
    return borderValues.includes(classes.selected.value) || !borderValues.length
      ? classes.selected
      : classes.get(borderValues[0]);
  }

  /** Whether Space chooses the outline as drawn. Once the user has edited the box, it confirms only that. */
  get isChoosingOutline() {
    const { undoStack } = this.#session;
    const laterActions = undoStack.slice(undoStack.findLastIndex((action) => action.question) + 1);
    return this.outlines !== null && !laterActions.some(({ kind, absent }) => kind === "answer" && !absent);
  }

  /** The classes of the digit keys. If they outnumber the keys: the ones around the question, then the selected. */
  get keyClasses() {
    const { classes, tools } = this.#app;
    const keyCount = this.outlines && tools.active === "answer" ? CLASS_KEY_COUNT : DIGIT_KEY_COUNT;
    if (classes.all.length <= keyCount) return classes.all;
    const nearbyValues = this.#nearbyValues.slice(0, keyCount - 2);
    return [...new Set([BACKGROUND, ...nearbyValues, classes.selected.value])].map((value) => classes.get(value));
  }

  /** Replace the questions that wait behind the current one. */
  replaceQueue(questions) {
    this.#queue = questions;
  }

  /** Show the next question that has not been answered or skipped. Sets `current` to null if none is left. */
  showNext() {
    const finishedBoxes = this.#listFinishingActions().map((action) => action.question.box);
    this.#queue = this.#queue.filter(({ center }) => !finishedBoxes.some((box) => isInsideBox(center, box)));
    this.current = null;
    this.outlines = null;
    if (this.#queue.length) this.show(this.#queue[0]);
  }

  show(question) {
    this.current = question;
    if (!this.#queue.includes(question)) this.#queue = [question, ...this.#queue];
    question.borderValues = this.#listValuesAround(question.box, 1);
    this.outlines = question.outlines && new CandidateOutlines(question.outlines, this.#session);
    const askedValues = this.outlines ? [this.outlines.labelValue] : [];
    this.#nearbyValues = [...new Set([...askedValues, ...this.#listValuesAround(question.box, NEIGHBORHOOD_RADIUS)])];
    this.#focus();
    const { image, geometry } = this.#session;
    const nextQuestion = this.#queue.find((other) => other !== question);
    if (nextQuestion && !image.isComplete) {
      image.getSlice(geometry.questionPlane, nextQuestion.center[geometry.questionPlane.normalAxis]);
    }
  }

  /** Bring the current question into the main view. */
  #focus() {
    this.#app.viewer.focusOn(this.current.center, this.current.box, this.#session.geometry.questionPlane);
  }

  /** Confirm the box as it is on screen, and the voxels on which the candidate outlines differ. */
  agree() {
    if (!this.#ensureVisible()) return;
    const outlineIndices = this.isChoosingOutline ? this.outlines.listConfirmedIndices() : [];
    const indices = Uint32Array.from(new Set([...this.#listBoxIndices(), ...outlineIndices])).sort();
    const values = Uint8Array.from(indices, (index) => this.#session.mask.values[index]);
    this.#finish({ description: "answer", kind: "answer", edit: { indices, values } });
  }

  /** Answer that alternative `alternativeIndex` of the candidate outlines fits best. */
  chooseOutline(alternativeIndex) {
    if (alternativeIndex >= this.outlines.alternativeCount) {
      showMessage(`No outline has the key ${CLASS_KEY_COUNT + alternativeIndex}.`);
      return;
    }
    if (!this.#ensureVisible()) return;
    const edit = this.outlines.createEdit(alternativeIndex);
    if (!edit.indices.length) this.skip();
    else if (this.#ensureUnlocked(edit)) this.#finish({ description: "answer", kind: "answer", edit });
  }

  /** Answer that all of the box is `labelClass`. */
  fill(labelClass) {
    if (!this.#ensureVisible()) return;
    const edit = createUniformEdit(this.#listBoxIndices(), labelClass.value);
    if (this.#ensureUnlocked(edit)) this.#finish({ description: "answer", kind: "answer", edit });
  }

  skip() {
    if (this.current) this.#finish({ description: "skip", kind: "skip" });
  }

  moveBorder(isOutward) {
    if (!this.#ensureVisible()) return;
    const { mask, geometry } = this.#session;
    const { name, value } = this.borderClass;
    const values = computeBorderMove(mask, geometry.questionPlane, this.current.box, value, isOutward);
    const indices = this.#listBoxIndices();
    if (!this.#ensureUnlocked({ indices, values })) return;
    const isChanged = (_, position) => mask.values[indices[position]] !== values[position];
    const edit = { indices: indices.filter(isChanged), values: Uint8Array.from(values.filter(isChanged)) };
    if (edit.indices.length) this.#app.perform({ description: "border move", kind: "answer", edit });
    else showMessage(`The box has no border of ${name} to move.`);
  }

  /** Have the model learn the answers that have not yet filled a round. */
  scheduleLearning() {
    if (this.#unscheduledCount) this.#app.updater.scheduleLearning();
    this.#unscheduledCount = 0;
  }

  #finish(action) {
    const { updater } = this.#app;
    if (!this.#app.perform({ ...action, question: this.current })) return;
    if (action.kind === "answer") this.#unscheduledCount++;
    updater.applyPrefetched();
    this.showNext();
    if (this.#unscheduledCount >= ROUND_SIZE || !this.current) this.scheduleLearning();
    if (this.#queue.length <= MIN_QUEUE_LENGTH) updater.prefetch();
  }

  /** Return whether the box and its labels are on screen. If not, show them: nobody can vouch for what is hidden. */
  #ensureVisible() {
    if (!this.current) return false;
    const { viewer, classes } = this.#app;
    const { questionPlane } = this.#session.geometry;
    const { center } = this.current;
    const shownValues = this.outlines
      ? [this.outlines.labelValue, ...this.outlines.getValues()]
      : Array.from(this.#listBoxIndices(), (index) => this.#session.mask.values[index]);
    const shownClasses = [...new Set(shownValues)].map((value) => classes.get(value));
    const hiddenClasses = shownClasses.filter(({ isHidden }) => isHidden);
    const isInView =
      viewer.mainViewport.plane === questionPlane &&
      viewer.crosshair[questionPlane.normalAxis] === center[questionPlane.normalAxis] &&
      viewer.mainViewport.contains(center);
    if (isInView && viewer.layer !== "none" && !hiddenClasses.length) {
      return this.#session.image.hasSlice(questionPlane, center[questionPlane.normalAxis]);
    }
    for (const labelClass of hiddenClasses) classes.setHidden(labelClass, false);
    if (viewer.layer === "none") viewer.layer = "mask";
    if (!isInView) this.#focus();
    showMessage("Nothing was answered, because the box or its mask was not on screen. Look at it, then answer.");
    return false;
  }

  /** Return whether an edit leaves all locked classes unchanged. */
  #ensureUnlocked({ indices, values }) {
    const { classes } = this.#app;
    const previousValues = Array.from(indices, (index) => this.#session.mask.values[index]);
    const changedValues = previousValues.flatMap((value, position) =>
      value === values[position] ? [] : [value, values[position]],
    );
    const lockedValue = changedValues.find((value) => classes.get(value).isLocked);
    if (lockedValue !== undefined)
      showMessage(`Nothing was changed, because ${classes.get(lockedValue).name} is locked.`);
    return lockedValue === undefined;
  }

  #listBoxIndices() {
    return Uint32Array.from(listBoxVoxels(this.current.box), (voxel) => this.#session.geometry.toIndex(voxel));
  }

  /** Return the foreground label values within `radius` voxels of `box` in its slice, the commonest first. */
  #listValuesAround(box, radius) {
    const { geometry, mask } = this.#session;
    const radii = [radius, radius, radius].with(geometry.questionPlane.normalAxis, 0);
    const counts = new Map();
    for (const voxel of listBoxVoxels(geometry.expandBox(box, radii))) {
      const value = mask.getValue(voxel);
      if (value !== BACKGROUND) counts.set(value, (counts.get(value) ?? 0) + 1);
    }
    return [...counts.keys()].sort((first, second) => counts.get(second) - counts.get(first));
  }

  #listFinishingActions() {
    return this.#session.undoStack.filter((action) => action.question);
  }
}
