// Operations on whole cases: open, approve, download, withdraw and restore.

import { CONFLICT_STATUS, postJson } from "./api.js";
import { createElement, formatAnnotator } from "./dom.js";
import { askConfirmation, showError, showMessage } from "./notifications.js";

const QUEUE_DESCRIPTIONS = { new: "is waiting for review", needs_approval: "needs approval" };

export function openCase(app, caseId) {
  return app.runExclusive(`Opening ${caseId}…`, async () => {
    await app.openCase(caseId);
    showMessage("");
  });
}

/** Open the next case with status `app.queueStatus`, other than the open one. Returns a sentence if there is none. */
async function advanceToNextCase(app) {
  await app.outbox.flush();
  const query = { status: app.queueStatus, ...(app.session && { image: app.session.caseId }) };
  const { image: caseId } = await postJson("next", query);
  if (caseId === null) return `No ${app.session ? "other " : ""}case ${QUEUE_DESCRIPTIONS[app.queueStatus]}.`;
  await app.openCase(caseId);
  return "";
}

export function openNextCase(app) {
  return app.runExclusive("Finding the next case…", async () => showMessage(await advanceToNextCase(app)));
}

/** Return why the mask cannot be approved now, or null. Makes a hidden mask visible. */
function findApprovalObstacle({ session, updater, tools, viewer }) {
  if (tools.hasOpenOutline) return "an outline is open. Enter fills it, and Esc discards it.";
  if (updater.isReplacing) return "the mask is about to be updated.";
  if (!session.hasBeenSeen) return "this mask has only just appeared. Look at it, then approve.";
  if (viewer.layer !== "none") return null;
  viewer.layer = "mask";
  return "the mask was hidden. Look at it, then approve.";
}

/** Store the mask on screen as the case's label, and open the next case. */
export function approveCase(app) {
  if (!app.ensureLease()) return;
  const obstacle = findApprovalObstacle(app);
  if (obstacle) {
    showMessage(`Not approved: ${obstacle}`);
    return;
  }
  const { caseId } = app.session;
  app.runExclusive("Approving…", async () => {
    await app.outbox.flush();
    let revision;
    try {
      revision = await (await app.session.sendMask("approve")).json();
    } catch (error) {
      if (error.status !== CONFLICT_STATUS) throw error;
      await resolveConflict(app, error);
      return;
    }
    const confirmation = `Approved ${caseId} as revision ${revision.id}.`;
    try {
      const remark = await advanceToNextCase(app);
      if (remark) await app.openCase(caseId);
      showMessage(`${confirmation} ${remark}`);
    } catch (error) {
      app.closeCase();
      showError(new Error(`${confirmation} The next case did not open. ${error.message}`));
    }
  });
}

async function resolveConflict(app, error) {
  const failure = new Error(`Not approved. ${error.message}`);
  showError(failure);
  const shouldReopen = await askConfirmation({
    title: "Somebody else changed this case's label",
    text: `${error.message} Your mask is kept in the Label tab, where you can restore it.`,
    confirmText: "Open the current label",
    cancelText: "Stay on my mask",
  });
  await (shouldReopen ? app.openCase(app.session.caseId) : app.refreshRecords());
  showError(failure);
}

/** Save the mask on screen as a NIfTI file. */
export function downloadMask(app) {
  const { caseId } = app.session;
  app.runExclusive("Preparing the file…", async () => {
    const response = await app.session.sendMask("download");
    const url = URL.createObjectURL(await response.blob());
    createElement("a", { href: url, download: `${caseId}.nii.gz` }).click();
    URL.revokeObjectURL(url);
    showMessage(`Downloaded the mask on screen as ${caseId}.nii.gz.`);
  });
}

/** After the user accepts `confirmation`, POST to `route`, reopen the case and show `resultText`. */
async function changeLabel(app, confirmation, route, parameters, resultText) {
  if (!app.ensureLease() || !(await askConfirmation(confirmation))) return;
  const { caseId, info } = app.session;
  app.runExclusive("Changing the label…", async () => {
    await app.outbox.flush();
    await postJson(route, { image: caseId, base_revision: info.revision, ...parameters });
    await app.openCase(caseId);
    showMessage(resultText);
  });
}

export function withdrawLabel(app) {
  const confirmation = {
    title: "Withdraw this label?",
    text: `${app.session.caseId} will have no label file until it is approved again. The revision is kept, and can be restored.`,
    confirmText: "Withdraw",
  };
  return changeLabel(app, confirmation, "/revisions/withdraw", {}, "Withdrew the label.");
}

export function restoreRevision(app, revision) {
  const confirmation = {
    title: `Restore revision ${revision.id}?`,
    text: `The mask by ${formatAnnotator(revision.client_id)} becomes the label of ${app.session.caseId}. All other revisions are kept.`,
    confirmText: "Restore",
  };
  return changeLabel(
    app,
    confirmation,
    "/revisions/restore",
    { revision: revision.id },
    `Restored revision ${revision.id}.`,
  );
}

export async function takeOverCase(app) {
  const isConfirmed = await askConfirmation({
    title: "Take over this case?",
    text: `${formatAnnotator(app.foreignLease.client_id)} will not be able to go on with it. Their stored work is kept.`,
    confirmText: "Take over",
  });
  if (!isConfirmed) return;
  const { caseId } = app.session;
  app.runExclusive("Taking over…", async () => {
    await postJson("/lease", { image: caseId, force: true });
    await app.openCase(caseId);
    showMessage("You have this case now.");
  });
}
