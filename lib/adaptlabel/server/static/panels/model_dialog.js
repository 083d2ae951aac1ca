// The model's running score and versions, and the labels that wait for the archive.

import { getJson, postJson } from "../api.js";
import { createButton, createElement, formatCount, formatTime, getElement, renderChildren, setText } from "../dom.js";
import { askConfirmation, showMessage } from "../notifications.js";
import { createScoreChart } from "./score_chart.js";

const REFRESH_INTERVAL_MS = 2000;

async function rollBack(app, versionId) {
  const isConfirmed = await askConfirmation({
    title: `Roll back to version ${versionId}?`,
    text: "Everybody's new cases will be segmented with that version. Answers and labels are kept.",
    confirmText: "Roll back",
  });
  if (!isConfirmed) return;
  getElement("model-dialog").close();
  app.runExclusive("Rolling back…", async () => {
    await app.outbox.flush();
    await postJson("rollback", { version: versionId });
    if (app.session) await app.openCase(app.session.caseId);
    showMessage(`Rolled back. New cases get the weights of version ${versionId}.`);
  });
}

function createTableRow(...cells) {
  return createElement("tr", {}, ...cells.map((content) => createElement("td", {}, content)));
}

function createVersionRow(app, { id, time, cause, image, client_id, restorable }, currentId) {
  let control = "";
  if (id === currentId) control = createElement("span", { className: "badge" }, "Served now");
  else if (restorable) control = createButton("Roll back", () => rollBack(app, id), { className: "small" });
  return createTableRow(id, time ? formatTime(time) : "", cause, image ?? "", client_id ?? "", control);
}

async function refreshModelDialog(app) {
  try {
    const { status, versions, scores, uploads } = await getJson("model");
    const sentences = [`${status.model}, version ${status.version}, on ${status.device}.`];
    if (status.frozen) sentences.push("It is frozen: answers are stored, but not learned.");
    if (status.last_failure) sentences.push(`The last failure to learn: ${status.last_failure}`);
    setText("model-summary", sentences.join(" "));
    renderChildren("score-chart", scores, () => (scores.length ? [createScoreChart(scores)] : []));
    const sourceVersion = { id: 0, cause: "source model", restorable: true };
    renderChildren("version-rows", [versions, status.version], () =>
      [...versions, sourceVersion].map((version) => createVersionRow(app, version, status.version)),
    );
    getElement("uploads").hidden = uploads.length === 0;
    renderChildren("upload-rows", uploads, () =>
      uploads.map((upload) =>
        createTableRow(upload.image, upload.revision, formatCount(upload.attempts, "attempt"), upload.error ?? ""),
      ),
    );
  } catch (error) {
    setText("model-summary", error.message);
  }
}

export function openModelDialog(app) {
  getElement("model-dialog").showModal();
  refreshModelDialog(app);
}

export function bindModelDialog(app) {
  getElement("retry-uploads").onclick = () =>
    postJson("/archive/retry").then(
      () => refreshModelDialog(app),
      (error) => setText("model-summary", error.message),
    );
  setInterval(() => getElement("model-dialog").open && refreshModelDialog(app), REFRESH_INTERVAL_MS);
}
