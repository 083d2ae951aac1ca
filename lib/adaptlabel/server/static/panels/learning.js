// The Learn button, and the progress of learning on the open case.

import { getElement, setText } from "../dom.js";

const SECONDS_PER_MINUTE = 60;

function formatRemainingTime(seconds) {
  if (seconds < SECONDS_PER_MINUTE) return "under a minute left";
  return `about ${Math.round(seconds / SECONDS_PER_MINUTE)} min left`;
}

function describeProgress({ state, fraction, remaining_seconds: remainingSeconds, changes_mask: changesMask }) {
  const outcome = changesMask ? "A better mask will follow." : "This teaches later cases.";
  if (state === "queued") return `Waiting to start. ${outcome}`;
  const remainingTime = remainingSeconds === null ? "" : `, ${formatRemainingTime(remainingSeconds)}`;
  return `${Math.round(100 * fraction)}%${remainingTime}. ${outcome}`;
}

export function renderLearning({ session, updater, caseState, monitor }) {
  if (!session) return;
  const learning = caseState?.learning;
  const isActive = Boolean(learning) && learning.state !== "stored";
  getElement("learning").hidden = !(isActive || updater.isReplacing) || updater.hasUpdate;
  setText("learn-text", updater.hasUpdate ? "Show the updated mask" : "Learn now");
  getElement("learn").classList.toggle("highlighted", updater.hasUpdate);
  // A fast model is done before a bar could be read.
  const showsProgress = isActive && monitor.state.slow;
  getElement("learning-progress").hidden = !showsProgress;
  if (!showsProgress) return;
  getElement("learning-bar").value = learning.fraction;
  setText("learning-text", describeProgress(learning));
}
