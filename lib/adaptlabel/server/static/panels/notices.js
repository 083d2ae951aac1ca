// Banners for conditions that last: an outage, another person's lease or approval, warnings, the archive's queue.

import { openCase, takeOverCase } from "../case_workflow.js";
import { createButton, createElement, formatAnnotator, formatCount, formatTime, renderChildren } from "../dom.js";
import { openModelDialog } from "./model_dialog.js";

// A notice is {kind, text}, and may have a `buttonText` with its `command`.

function listServerNotices({ monitor, outbox }) {
  const notices = [];
  const error = monitor.error ?? outbox.error;
  if (error) {
    const advice = outbox.isPersisted
      ? "This browser keeps your changes and sends them"
      : "Keep this page open, to send your changes";
    notices.push({ kind: "error", text: `${error.message} ${advice} when the server is back.` });
  }
  const { notice, archive_queue: uploadCount } = monitor.state ?? {};
  if (notice) notices.push({ kind: "warning", text: notice });
  if (uploadCount) {
    const text = `${formatCount(uploadCount, "label")} stored here, but not yet in the archive.`;
    notices.push({ kind: "warning", text, buttonText: "Details", command: openModelDialog });
  }
  return notices;
}

function describeLabel({ id, kind, client_id, time }) {
  if (kind === "imported") return `revision ${id}, imported from the label file on ${formatTime(time)}`;
  return `revision ${id}, ${kind} by ${formatAnnotator(client_id)} on ${formatTime(time)}`;
}

function listCaseNotices({ session, caseState, foreignLease }) {
  const notices = [];
  const { label, warning } = session.info;
  if (foreignLease) {
    const text = `${formatAnnotator(foreignLease.client_id)} has this case until ${formatTime(foreignLease.expires)}. You can look, but not edit.`;
    notices.push({ kind: "warning", text, buttonText: "Take over", command: takeOverCase });
  }
  if (caseState && caseState.label?.id !== label?.id) {
    const text = `The label changed after you opened this case: ${caseState.label ? describeLabel(caseState.label) : "it was withdrawn"}.`;
    notices.push({ kind: "warning", text, buttonText: "Reopen", command: (app) => openCase(app, session.caseId) });
  } else if (label && caseState?.unapproved_changes) {
    notices.push({
      kind: "warning",
      text: `There are unapproved changes. Until you approve them, the label stays ${describeLabel(label)}.`,
    });
  } else if (label) {
    notices.push({ kind: "success", text: `This is the case's label: ${describeLabel(label)}.` });
  }
  if (warning) notices.push({ kind: "warning", text: warning });
  return notices;
}

export function renderNotices(app) {
  const notices = [...listServerNotices(app), ...(app.session ? listCaseNotices(app) : [])];
  renderChildren("notices", [app.session?.caseId, notices], () =>
    notices.map(({ kind, text, buttonText, command }) => {
      const element = createElement("p", { className: `notice ${kind}` }, createElement("span", {}, text));
      if (command) element.append(createButton(buttonText, () => app.runCommand(command, { needsCase: false })));
      return element;
    }),
  );
}
