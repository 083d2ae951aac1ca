// The page's state, and the steps that connect its parts.

import { acquireLease, getBuffer, getJson } from "./api.js";
import { ClassTable } from "./data/class_table.js";
import { createUniformEdit } from "./data/mask.js";
import { formatAnnotator, formatVolume } from "./dom.js";
import { CaseSession } from "./editing/case_session.js";
import { isMaskComing, MaskUpdater } from "./editing/mask_updater.js";
import { QuestionQueue } from "./editing/questions.js";
import { Tools } from "./editing/tools.js";
import { showError, showMessage } from "./notifications.js";
import { Outbox } from "./outbox.js";
import { ServerMonitor } from "./server_monitor.js";
import { Viewer } from "./viewer/viewer.js";

const HEATMAP_LAYERS = ["uncertainty", "saliency"];

export class ReviewApp {
  /** These belong to the open case, and are null while there is none. */
  session = null;
  questions = null;
  updater = null;
  /** The open case's stored annotations and label revisions. */
  records = { annotations: [], revisions: [] };
  classes = null;
  /** While an exclusive operation runs, input is ignored: it would apply to something that nobody has seen. */
  isBusy = false;
  /** The status of the cases that Approve and Next step through. */
  queueStatus = "new";
  #renderers = [];
  #isFrameRequested = false;
  #recordsKey = null;

  constructor() {
    this.viewer = new Viewer(() => this.requestRender());
    this.tools = new Tools(this);
    this.monitor = new ServerMonitor(this);
    this.outbox = new Outbox({
      onChange: () => this.requestRender(),
      onRejection: (error) => this.#handleRejection(error),
    });
  }

  /** The server's last report on the open case, or null. */
  get caseState() {
    const caseState = this.monitor.state?.case;
    return caseState && caseState.image === this.session?.caseId ? caseState : null;
  }

  /** The lease on the open case if somebody else holds it, and otherwise null. */
  get foreignLease() {
    const lease = this.caseState?.lease;
    return lease && lease.client_id !== this.monitor.state.annotator ? lease : null;
  }

  /** Call each of `renderers` with this object whenever the page is drawn. */
  addRenderers(...renderers) {
    this.#renderers.push(...renderers);
  }

  requestRender() {
    document.body.dataset.state = "rendering";
    if (this.#isFrameRequested) return;
    this.#isFrameRequested = true;
    requestAnimationFrame(() => {
      this.#isFrameRequested = false;
      this.#render();
    });
  }

  /** Run `command(app)` for the user, unless the page is busy. A stroke in progress is stored first. */
  runCommand(command, { needsCase = true } = {}) {
    if (this.isBusy || (needsCase && !this.session)) return;
    this.tools.commitStroke();
    command(this);
    this.requestRender();
  }

  /** Run the async function `operation` and ignore other input meanwhile. Its error is shown. */
  async runExclusive(progressText, operation) {
    if (this.isBusy) return;
    this.isBusy = true;
    showMessage(progressText);
    this.requestRender();
    await operation().catch(showError);
    this.isBusy = false;
    this.requestRender();
  }

  /** Open case `caseId`, and lease it unless somebody else has it. */
  async openCase(caseId) {
    // Corrections too, which no round of answers has scheduled.
    if (this.session?.undoStack.length) this.updater.scheduleLearning();
    await this.outbox.flush();
    this.classes ??= new ClassTable((await getJson("labels")).labels);
    const session = await CaseSession.open(caseId, { outbox: this.outbox, onChange: () => this.requestRender() });
    await acquireLease(caseId);
    const state = await getJson("state", { image: caseId });
    this.closeCase();
    this.monitor.state = state;
    this.session = session;
    this.updater = new MaskUpdater(this, session);
    this.questions = new QuestionQueue(this, session);
    history.replaceState(null, "", `?${new URLSearchParams({ case: caseId })}`);
    this.viewer.open(session.geometry, session.info.target_box ?? session.geometry.fullBox);
    this.viewer.layer = "mask";
    this.resetWindow();
    this.tools.active = session.info.questions.length && !session.info.label ? "answer" : "navigate";
    if (this.tools.active === "answer") this.questions.showNext();
    await this.loadImage();
    await this.refreshRecords();
    session.markDisplayed();
  }

  closeCase() {
    this.session?.close();
    this.session = null;
    this.updater = null;
    this.questions = null;
    this.records = { annotations: [], revisions: [] };
    this.tools.discardOutline();
    history.replaceState(null, "", location.pathname);
  }

  /** Wait for the main view's slice, and start to load the rest of the image. */
  async loadImage() {
    const { image } = this.session;
    const { plane } = this.viewer.mainViewport;
    await image.loadSlice(plane, this.viewer.crosshair[plane.normalAxis]);
    this.requestRender();
    image.loadVolume();
  }

  resetWindow() {
    const [low, high] = this.session.image.intensity.window;
    this.viewer.window = { level: (low + high) / 2, width: high - low || 1 };
  }

  selectTool(name) {
    this.tools.fillOutline();
    this.tools.active = name;
    if (name !== "answer") this.questions.scheduleLearning();
    else if (this.questions.current) this.questions.show(this.questions.current);
    else this.updater.prefetch();
  }

  /** Return whether the case may be changed by this user. If not, say why. */
  ensureLease() {
    const lease = this.foreignLease;
    if (lease) showMessage(`Nothing was changed, because ${formatAnnotator(lease.client_id)} has this case.`);
    return lease === null;
  }

  /** Apply and store `action` (see case_session.js). Returns whether that was allowed. */
  perform(action) {
    if (!this.ensureLease()) return false;
    showMessage("");
    this.session.perform(action);
    return true;
  }

  declareAbsent(labelClass) {
    const edit = createUniformEdit(this.session.mask.findIndices(labelClass.value), 0);
    const action = { description: `absence of ${labelClass.name}`, kind: "answer", edit, absent: [labelClass.name] };
    if (this.perform(action))
      showMessage(`Removed ${labelClass.name} from the mask. Restore, beside its name, takes that back.`);
  }

  /** Undo the newest action. After a reload, undo the newest annotation that is stored under this user's name. */
  undo() {
    if (!this.ensureLease()) return;
    const action = this.session.undoStack.at(-1);
    if (action) this.revertAction(action);
    else this.runExclusive("", () => this.#undoStoredAnnotation());
    if (action?.question) {
      this.tools.active = "answer";
      this.questions.show(action.question);
    }
  }

  redo() {
    if (!this.ensureLease()) return;
    const action = this.session.redo();
    showMessage(action ? `Redid the ${action.description}.` : "There is nothing to redo.");
    if (action?.question && this.tools.active === "answer") this.questions.showNext();
  }

  /** Remove any stored annotation of the open case. */
  removeAnnotation(annotationId) {
    if (!this.ensureLease()) return;
    const action = this.session.undoStack.find((candidate) => candidate.annotationId === annotationId);
    if (action) {
      this.revertAction(action);
      return;
    }
    this.session.removeAnnotation(annotationId, (response) => this.#reportUndo("annotation", response));
    this.updater.reload().catch(showError);
  }

  async learnNow() {
    if (this.updater.isReplacing || !this.ensureLease()) return;
    if (this.monitor.state.frozen || this.session.info.label) {
      const reason = this.monitor.state.frozen ? "The model is frozen" : "This case has a label";
      showMessage(`${reason}, so only your own edits change the mask.`);
      return;
    }
    showMessage("Learning from this case. You can go on working.");
    try {
      const { session, updater } = this;
      const isChanged = await updater.learnNow();
      if (session !== this.session) return;
      if (isMaskComing(session.info)) showMessage("Learning goes on in the background. You can work or approve meanwhile.");
      else if (!isChanged) showMessage("Learning did not change the mask.");
    } catch (error) {
      showError(error);
    }
  }

  handleSnapshotApplied(isChanged) {
    const { info, changes, geometry } = this.session;
    this.questions.replaceQueue(info.questions);
    if (this.tools.active === "answer" && !this.questions.current) this.questions.showNext();
    if (!isChanged) return;
    const [, added, removed, relabeled] = changes.voxelCounts.map((count) =>
      formatVolume(count * geometry.voxelVolumeMl),
    );
    showMessage(`Mask updated: ${added} added, ${removed} removed, ${relabeled} relabeled. H shows where.`);
  }

  handleServerState(state, isReconnected) {
    if (!this.caseState || this.isBusy) return;
    if (isReconnected) this.session.image.loadVolume();
    this.updater.handleProgress(state.case);
    if (!this.#areRecordsCurrent()) this.refreshRecords().catch(showError);
  }

  async refreshRecords() {
    const { session } = this;
    const key = this.#computeRecordsKey();
    const query = { image: session.caseId };
    const [annotations, revisions] = await Promise.all([getJson("/answers", query), getJson("/revisions", query)]);
    if (session !== this.session) return;
    this.records = { annotations, revisions };
    this.#recordsKey = key;
    this.requestRender();
  }

  #computeRecordsKey() {
    const { caseId, undoStack, removalCount } = this.session;
    const { answer_count, label } = this.caseState ?? {};
    return JSON.stringify([caseId, undoStack.length, removalCount, this.outbox.length, answer_count, label?.id]);
  }

  #areRecordsCurrent() {
    return this.#recordsKey === this.#computeRecordsKey();
  }

  /** Undo `action`, which may be any of this session's. */
  revertAction(action) {
    if (!this.ensureLease()) return;
    const isNewest = action === this.session.undoStack.at(-1);
    this.session.revert(action, (response) => this.#reportUndo(action.description, response));
    showMessage(action.kind === "skip" ? "Undid the skip." : "");
    // Later actions may overlap this one, and only the server knows what lay under them.
    if (!isNewest) this.updater.reload().catch(showError);
    else if (action.edit && action.baseInfo !== this.session.info) this.updater.prefetch();
  }

  async #undoStoredAnnotation() {
    await this.outbox.flush();
    await this.refreshRecords();
    const annotation = this.records.annotations.findLast(({ client_id }) => client_id === this.monitor.state.annotator);
    if (annotation) this.removeAnnotation(annotation.id);
    else showMessage("You have nothing to undo. The Edits tab can remove anybody's answer or correction.");
  }

  #reportUndo(description, response) {
    const remark = this.session?.info.label ? " The approved label is unchanged." : "";
    if (response?.undone) showMessage(`Undid the ${description}.${remark}`);
    else if (response)
      showMessage(`The server had no such ${description} to undo: it was a repeat, or already removed.`);
  }

  /** Report that the server refused a change, and take the change off the screen. */
  async #handleRejection(error) {
    const report = () => showError(new Error(`A change was not stored. ${error.message}`));
    report();
    await this.updater?.reload().catch(() => {});
    report();
  }

  /** Return the volume that the viewer's layer draws over the image, or null. Starts to load a missing heat map. */
  #getOverlay() {
    const { layer } = this.viewer;
    const { heatmaps, changes, query } = this.session;
    if (layer === "changes") return changes?.kinds ?? null;
    if (!HEATMAP_LAYERS.includes(layer)) return null;
    if (!heatmaps.has(layer)) this.#loadHeatmap(heatmaps, layer, query);
    return heatmaps.get(layer);
  }

  async #loadHeatmap(heatmaps, kind, query) {
    heatmaps.set(kind, null);
    try {
      heatmaps.set(kind, new Uint8Array(await getBuffer("heatmap", { ...query, kind })));
    } catch (error) {
      heatmaps.delete(kind);
      if (this.viewer.layer === kind) this.viewer.layer = "mask";
      showError(error);
    }
    this.requestRender();
  }

  #render() {
    if (this.session) {
      const { image, mask } = this.session;
      const questionBox = this.tools.active === "answer" ? this.questions.current?.box : null;
      const content = { image, mask, questionBox, classes: this.classes, overlay: this.#getOverlay() };
      this.viewer.render(content, (viewport) => this.tools.getPath(viewport));
    }
    for (const render of this.#renderers) render(this);
    const isSending = this.outbox.length > 0 || Boolean(this.updater?.isReplacing);
    document.body.dataset.state = this.isBusy ? "busy" : isSending ? "sending" : "ready";
    document.body.classList.toggle("is-busy", this.isBusy);
    document.body.classList.toggle("has-case", this.session !== null);
  }
}
