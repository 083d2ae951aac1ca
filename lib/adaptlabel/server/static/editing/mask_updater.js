// Fetches better masks while the model learns in the background.
//
// A fetched mask never replaces the one on screen by itself. It waits until the user has just answered a question,
// or asks for it.

import { postJson } from "../api.js";
import { fetchSnapshot } from "./case_session.js";

/** Return whether `info`, from the server, says that a round has been started which will change the mask. */
export function isMaskComing({ learning }) {
  return Boolean(learning?.changes_mask) && learning.state !== "stored";
}

export class MaskUpdater {
  /** Whether the user waits for a mask that `learnNow` or `reload` will put on screen. */
  isReplacing = false;
  #app;
  #session;
  #prefetched = null;
  #isPrefetching = false;
  #replacementCount = 0;
  /** Whether the server was last seen working toward a better mask. Learning a case again leaves its ids the same. */
  #expectsMask = false;

  constructor(app, session) {
    this.#app = app;
    this.#session = session;
  }

  /** Whether a mask is waiting that differs from the one on screen. */
  get hasUpdate() {
    return this.#isPrefetchedValid() && this.#prefetched.isDifferent;
  }

  /** Ask the server to learn the stored annotations in the background. */
  scheduleLearning() {
    this.#app.outbox.enqueue({ route: "schedule", query: {} });
  }

  /** Prefetch a snapshot if `progress`, from the server, shows that the case's prediction has changed. */
  handleProgress(progress) {
    const newestInfo = this.#isPrefetchedValid() ? this.#prefetched.info : this.#session.info;
    const isChanged = progress.learned_annotation_id !== newestInfo.learned_annotation_id;
    this.#expectsMask ||= isMaskComing(progress);
    const hasArrived = this.#expectsMask && !isMaskComing(progress);
    if ((isChanged || hasArrived) && !this.#isRelearning(progress)) this.prefetch();
  }

  /** Fetch a snapshot in the background. A failure is left to the connection status, and to the next poll. */
  async prefetch() {
    if (this.#isPrefetching || this.isReplacing) return;
    this.#isPrefetching = true;
    const actionCount = this.#session.undoStack.length;
    const snapshot = await this.#fetchSnapshot().catch(() => null);
    this.#isPrefetching = false;
    // Another person's approval is announced and never applied silently.
    if (snapshot?.info.revision !== this.#session.info.revision || this.#isRelearning(snapshot.info)) return;
    this.#prefetched = { ...snapshot, isDifferent: !this.#session.rebase(snapshot).changes.isEmpty };
    // With no question on screen, new ones are needed now. They are shown, but the mask is not replaced.
    const { questions, tools } = this.#app;
    if (this.#app.session === this.#session && tools.active === "answer" && !questions.current) {
      questions.replaceQueue(snapshot.info.questions);
      questions.showNext();
      // All of them may have been skipped while the request was under way.
      if (!questions.current && this.#session.undoStack.length > actionCount) this.prefetch();
    }
    this.#app.requestRender();
  }

  /** Put the prefetched snapshot on screen, if there is one. */
  applyPrefetched() {
    if (this.#isPrefetchedValid()) this.#apply(this.#prefetched);
  }

  /**
   * Show the waiting mask. If none waits, learn from all annotations, corrections included, and show the result.
   * A slow model only starts to learn, and its result waits like any other.
   */
  async learnNow() {
    if (this.hasUpdate) return this.#apply(this.#prefetched);
    return this.#replaceMask(async () => {
      await this.#app.outbox.flush();
      await this.#waitForLearning(true);
    });
  }

  /** Replace the mask on screen by the server's. Resolves to whether any voxel changed. */
  reload() {
    return this.#replaceMask(() => {});
  }

  async #replaceMask(prepare) {
    this.#replacementCount++;
    this.isReplacing = true;
    try {
      await prepare();
      let snapshot;
      do {
        snapshot = await this.#fetchSnapshot();
        if (this.#isRelearning(snapshot.info)) {
          await this.#waitForLearning(false);
          snapshot = await this.#fetchSnapshot();
        }
        await this.#app.tools.waitForStrokeEnd();
      } while (!this.#isValid(snapshot));
      return this.#app.session === this.#session && this.#apply(snapshot);
    } finally {
      this.isReplacing = --this.#replacementCount > 0;
      this.#app.requestRender();
    }
  }

  async #fetchSnapshot() {
    const { removalCount, info: baseInfo } = this.#session;
    await this.#app.outbox.flush();
    const query = { ...this.#session.query, skipped_count: this.#app.questions.skippedCount };
    const sentKeys = new Set(this.#session.undoStack.map((action) => action.outboxKey));
    const snapshot = await fetchSnapshot(query);
    this.#expectsMask = isMaskComing(snapshot.info);
    return { ...snapshot, removalCount, baseInfo, sentKeys };
  }

  #waitForLearning(applyCorrections) {
    return postJson("learn", { ...this.#session.query, apply_corrections: applyCorrections });
  }

  /** After a learned annotation is removed, the server's mask is the initial one until the case is learned again. */
  #isRelearning(progress) {
    return progress.learning !== null && progress.learned_annotation_id < this.#session.info.learned_annotation_id;
  }

  #isValid(snapshot) {
    return snapshot.removalCount === this.#session.removalCount && snapshot.baseInfo === this.#session.info;
  }

  #isPrefetchedValid() {
    return this.#prefetched !== null && this.#isValid(this.#prefetched);
  }

  #apply(snapshot) {
    const isChanged = this.#session.applySnapshot(snapshot);
    this.#prefetched = null;
    this.#app.handleSnapshotApplied(isChanged);
    return isChanged;
  }
}
