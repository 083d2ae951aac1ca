// An open case: the mask on screen, and the user's actions on it with undo and redo.
//
// The mask on screen is a snapshot from the server plus the actions taken since. An action is
// {description, kind, edit, points, absent, question}:
//   kind: "answer" (may change the whole mask when it is learned), "correction" (stays local) or "skip"
//   edit: the voxels that it sets
//   points: the edit that the model learns from, if that is less than `edit`
//   absent: names of classes that it declares absent
//   question: the question that it finishes

import { getJson, sendRequest } from "../api.js";
import { Geometry } from "../data/geometry.js";
import { ImageVolume } from "../data/image_volume.js";
import { Mask } from "../data/mask.js";
import { decodeMask, encodeEdit, encodeMask } from "../data/run_length.js";

const NEWLINE = 10;
// A mask cannot be approved until it has been on screen for this long.
const MIN_DISPLAY_TIME_MS = 1000;

/** Fetch the case's current mask and questions. Returns the `info` and the encoded `maskBuffer`. */
export async function fetchSnapshot(query) {
  const response = await sendRequest("POST", "snapshot", query);
  const buffer = await response.arrayBuffer();
  const headerLength = new Uint8Array(buffer).indexOf(NEWLINE);
  const info = JSON.parse(new TextDecoder().decode(buffer.slice(0, headerLength)));
  return { info, maskBuffer: buffer.slice(headerLength + 1) };
}

export class CaseSession {
  undoStack = [];
  redoStack = [];
  /** Counts removals of annotations. A snapshot that was requested before the last one is out of date. */
  removalCount = 0;
  /** The differences that the last snapshot made, or null. */
  changes = null;
  /** Heat maps of the current snapshot by kind. Null while one is loading. */
  heatmaps = new Map();
  #displayTime = performance.now();
  #outbox;
  #onChange;

  static async open(caseId, { outbox, onChange }) {
    const scanInfo = await getJson("scan", { image: caseId });
    const snapshot = await fetchSnapshot({ image: caseId, fingerprint: scanInfo.fingerprint, is_opening: true });
    return new CaseSession({ caseId, scanInfo, snapshot, outbox, onChange });
  }

  constructor({ caseId, scanInfo, snapshot, outbox, onChange }) {
    this.caseId = caseId;
    this.scanInfo = scanInfo;
    /** With the fingerprint, the server refuses a request if the case's file has been replaced. */
    this.query = { image: caseId, fingerprint: scanInfo.fingerprint };
    this.geometry = new Geometry(scanInfo.shape, scanInfo.affine, scanInfo.slice_axis);
    this.info = snapshot.info;
    this.mask = new Mask(this.geometry, decodeMask(snapshot.maskBuffer, this.geometry.voxelCount));
    this.#outbox = outbox;
    this.#onChange = onChange;
    this.selectChannel(0);
  }

  /** Whether the user has had the time to see the mask since it was last replaced. */
  get hasBeenSeen() {
    return performance.now() - this.#displayTime >= MIN_DISPLAY_TIME_MS;
  }

  /** POST the mask on screen to `route`, with the version, revision and annotations that it was made from. */
  sendMask(route) {
    const annotationIds = this.undoStack.map((action) => action.annotationId ?? 0);
    const origin = {
      version: this.info.version ?? 0,
      base_revision: this.info.revision,
      last_annotation_id: Math.max(this.info.last_annotation_id, ...annotationIds),
    };
    return sendRequest("POST", route, { ...this.query, ...origin }, { body: encodeMask(this.mask.values) });
  }

  markDisplayed() {
    this.#displayTime = performance.now();
  }

  selectChannel(channel) {
    const { query, geometry } = this;
    this.image?.close();
    this.image = new ImageVolume({
      query,
      geometry,
      channel,
      intensity: this.scanInfo.channels[channel],
      onLoad: this.#onChange,
    });
  }

  /** Apply `action` to the mask, and queue it for the server. */
  perform(action) {
    this.redoStack = [];
    this.#execute(action);
  }

  /** Perform the last undone action again, and return it. Returns undefined if there is none. */
  redo() {
    const action = this.redoStack.pop();
    if (action) this.#execute(action);
    return action;
  }

  /**
   * Take `action` out of the mask on screen, and queue its removal from the store.
   * @param {function} onResponse Called with the server's response, or with null if the server refused.
   */
  revert(action, onResponse) {
    this.undoStack.splice(this.undoStack.indexOf(action), 1);
    this.redoStack.push(action);
    if (action.kind === "skip") return;
    this.mask.revertEdit(action.edit, action.previousValues);
    this.removeAnnotation(action.annotationId, onResponse, action.outboxKey);
  }

  /** Queue the removal of annotation `annotationId`, or, while that is unknown, of the one sent as `outboxKey`. */
  removeAnnotation(annotationId, onResponse, outboxKey) {
    this.removalCount++;
    const query = annotationId ? { ...this.query, annotation_id: annotationId } : this.query;
    this.#outbox.enqueue({ route: "undo", query, annotationKey: outboxKey }, onResponse);
  }

  /** Return a snapshot's `mask` with the actions that are not among its `sentKeys`, and their `previousValues`. */
  rebase({ maskBuffer, sentKeys }) {
    const mask = new Mask(this.geometry, decodeMask(maskBuffer, this.geometry.voxelCount));
    // An action that was sent during the request may be included already. Applying it again changes nothing.
    const missingActions = this.undoStack.filter((action) => action.kind !== "skip" && !sentKeys.has(action.outboxKey));
    const previousValues = new Map(missingActions.map((action) => [action, mask.applyEdit(action.edit)]));
    return { mask, previousValues, changes: mask.computeChanges(this.mask) };
  }

  /** Put `snapshot` on screen, and return whether that changed any voxel. */
  applySnapshot(snapshot) {
    const { mask, previousValues, changes } = this.rebase(snapshot);
    for (const [action, values] of previousValues)
      Object.assign(action, { previousValues: values, baseInfo: snapshot.info });
    this.info = snapshot.info;
    this.mask = mask;
    this.heatmaps = new Map();
    if (changes.isEmpty) return false;
    this.changes = changes;
    this.markDisplayed();
    return true;
  }

  close() {
    this.image.close();
  }

  #execute(action) {
    this.undoStack.push(action);
    if (action.kind === "skip") return;
    action.previousValues = this.mask.applyEdit(action.edit);
    action.baseInfo = this.info;
    action.annotationId = null;
    const body = { is_correction: action.kind === "correction" };
    if (action.absent) body.absent = action.absent;
    else body.runs = encodeEdit(action.edit);
    if (action.points) body.point_runs = encodeEdit(action.points);
    const outboxKey = this.#outbox.enqueue({ route: "annotations", query: this.query, body }, (response) => {
      // After an undo and a redo, the action belongs to a later request.
      if (action.outboxKey === outboxKey) action.annotationId = response?.annotation_id ?? null;
    });
    action.outboxKey = outboxKey;
  }
}
