// The Label tab: every revision of the case's label.

import { restoreRevision, withdrawLabel } from "../case_workflow.js";
import { createButton, createElement, formatAnnotator, formatTime, renderChildren } from "../dom.js";
import { isTabSelected } from "./tabs.js";

const KIND_DESCRIPTIONS = { imported: "imported from file", rejected: "lost a conflict" };

function createRevisionRow(app, revision, isCurrent) {
  const { id, kind, client_id, time, version, scan } = revision;
  const isOfThisScan = scan === app.session.scanInfo.fingerprint;
  const details = [formatTime(time)];
  if (kind !== "imported") details.unshift(formatAnnotator(client_id));
  if (kind === "approved" && version !== null) details.push(`model version ${version}`);
  if (!isOfThisScan) details.push("of a replaced scan");
  const title = createElement("b", {}, `Revision ${id}: ${KIND_DESCRIPTIONS[kind] ?? kind}`);
  const text = createElement("span", { className: "row-text" }, title, createElement("small", {}, details.join(", ")));
  const row = createElement("li", {}, text);
  if (isCurrent) {
    text.append(createElement("span", { className: "badge" }, "Current label"));
    row.append(createButton("Withdraw", () => app.runCommand(withdrawLabel), { className: "small" }));
  } else if (kind !== "withdrawn" && isOfThisScan) {
    row.append(
      createButton("Restore", () => app.runCommand(() => restoreRevision(app, revision)), { className: "small" }),
    );
  }
  return row;
}

export function renderRevisions(app) {
  if (!app.session || !isTabSelected("label")) return;
  const { revisions } = app.records;
  const currentId = app.caseState?.label?.id;
  renderChildren("revision-list", [revisions, currentId], () =>
    revisions.toReversed().map((revision) => createRevisionRow(app, revision, revision.id === currentId)),
  );
}
