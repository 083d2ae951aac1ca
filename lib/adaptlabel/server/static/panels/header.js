// The open case's name and status, the user's name, and the connection state.

import { acquireLease, getAnnotatorName, sendRequest, setAnnotatorName } from "../api.js";
import { formatCount, formatStatus, getElement, setText } from "../dom.js";
import { showError } from "../notifications.js";

/** Work under `name` from now on, and move the lease to it. */
async function changeName(app, name) {
  const previousName = getAnnotatorName();
  setAnnotatorName(name);
  // A queued change would renew the lease under the previous name.
  await app.outbox.flush();
  await sendRequest("DELETE", "/lease", { client_id: previousName });
  if (app.session) await acquireLease(app.session.caseId);
  await app.monitor.poll();
}

export function bindHeader(app) {
  const nameInput = getElement("annotator-name");
  nameInput.value = getAnnotatorName();
  nameInput.onchange = () => changeName(app, nameInput.value.trim()).catch(showError);
}

/** Return the connection indicator's `kind` and `text`. */
function describeConnection({ outbox, monitor }) {
  const error = monitor.error ?? outbox.error;
  if (error) {
    const cause = error.status === null ? "No connection" : "Server error";
    return {
      kind: "offline",
      text: outbox.length ? `${cause}: ${formatCount(outbox.length, "change")} not stored` : cause,
    };
  }
  if (!monitor.state) return { kind: "sending", text: "Connecting…" };
  return outbox.length ? { kind: "sending", text: "Storing…" } : { kind: "online", text: "All stored" };
}

export function renderHeader(app) {
  const { session, caseState, monitor } = app;
  setText("case-name", session?.caseId ?? "");
  getElement("case-name").title = session?.caseId ?? "";
  setText("case-status", caseState ? formatStatus(caseState.status) : "");
  getElement("case-status").dataset.status = caseState?.status ?? "";
  const connection = describeConnection(app);
  setText("connection", connection.text);
  getElement("connection").dataset.kind = connection.kind;
  getElement("annotator-name").title = monitor.state ? `Your work is stored under: ${monitor.state.annotator}` : "";
  setText("next-text", app.queueStatus === "needs_approval" ? "Next to approve" : "Next case");
  for (const button of document.querySelectorAll("[data-needs-case]")) button.disabled = !session;
}
