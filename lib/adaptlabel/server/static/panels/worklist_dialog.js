// The worklist. The server searches, filters and pages it, so the page holds only one page of rows.

import { getJson } from "../api.js";
import { openCase, openNextCase } from "../case_workflow.js";
import {
  createButton,
  createElement,
  formatAnnotator,
  formatStatus,
  formatTime,
  getElement,
  renderChildren,
  setText,
} from "../dom.js";

const PAGE_SIZE = 50;
const REFRESH_INTERVAL_MS = 3000;
const STATUSES = ["new", "in_progress", "needs_approval", "approved", "failed"];

const filter = { status: "", offset: 0 };
let isLoading = false;
let isOutdated = false;

function closeAndRun(app, command) {
  getElement("worklist-dialog").close();
  app.runCommand(command, { needsCase: false });
}

function createRow(app, row) {
  const { lease, details } = row;
  const openButton = createButton(row.image, () => closeAndRun(app, () => openCase(app, row.image)), {
    className: "link",
  });
  const status = createElement("span", { className: "badge" }, formatStatus(row.status));
  status.dataset.status = row.status;
  const statusNote = row.error || (row.status === "approved" && row.unapproved_changes ? "has unapproved changes" : "");
  const cells = [
    [openButton],
    [status, createElement("small", {}, statusNote)],
    lease
      ? [
          lease.client_id === app.monitor.state?.annotator ? "You" : formatAnnotator(lease.client_id),
          createElement("small", {}, `until ${formatTime(lease.expires)}`),
        ]
      : [],
    [details.PatientID ?? "", createElement("small", {}, details.StudyDate ?? "")],
    [[details.Modality, details.SeriesDescription].filter(Boolean).join(" ")],
    [row.score === null ? "" : row.score.toFixed(row.score < 10 ? 2 : 0)],
    row.ohif_url ? [createElement("a", { href: row.ohif_url, target: "_blank" }, "OHIF")] : [],
  ];
  const properties = { ariaCurrent: String(row.image === app.session?.caseId) };
  return createElement("tr", properties, ...cells.map((content) => createElement("td", {}, ...content)));
}

function renderFilters(app, statusCounts) {
  const totalCount = Object.values(statusCounts).reduce((sum, count) => sum + count, 0);
  renderChildren("worklist-filters", [statusCounts, filter.status], () =>
    ["", ...STATUSES].map((status) => {
      const text = status ? `${formatStatus(status)} ${statusCounts[status] ?? 0}` : `All ${totalCount}`;
      return createButton(text, () => changeFilter(app, { status, offset: 0 }), {
        ariaPressed: String(status === filter.status),
      });
    }),
  );
}

/** Load the rows again. Only one request is under way at a time, so that typing builds no backlog. */
async function refreshWorklist(app) {
  isOutdated = true;
  if (isLoading) return;
  isLoading = true;
  while (isOutdated) {
    isOutdated = false;
    await loadRows(app);
  }
  isLoading = false;
}

async function loadRows(app) {
  const query = { search: getElement("worklist-search").value, offset: filter.offset, limit: PAGE_SIZE };
  if (filter.status) query.status = filter.status;
  try {
    const { rows, match_count: matchCount, status_counts: statusCounts } = await getJson("worklist", query);
    if (isOutdated) return;
    renderFilters(app, statusCounts);
    renderChildren("worklist-rows", [rows, app.session?.caseId], () => rows.map((row) => createRow(app, row)));
    const range = `${filter.offset + 1} to ${filter.offset + rows.length} of ${matchCount.toLocaleString("en")}`;
    setText("worklist-range", rows.length ? range : "No case matches.");
    getElement("worklist-previous").disabled = filter.offset === 0;
    getElement("worklist-next").disabled = filter.offset + PAGE_SIZE >= matchCount;
    getElement("step-needs-approval").disabled = !statusCounts.needs_approval;
  } catch (error) {
    setText("worklist-range", error.message);
  }
}

function changeFilter(app, changes) {
  Object.assign(filter, changes);
  refreshWorklist(app);
}

function stepThroughCases(app, status) {
  app.queueStatus = status;
  closeAndRun(app, openNextCase);
}

export function openWorklistDialog(app) {
  getElement("worklist-dialog").showModal();
  refreshWorklist(app);
}

export function bindWorklistDialog(app) {
  getElement("worklist-search").oninput = () => changeFilter(app, { offset: 0 });
  getElement("worklist-previous").onclick = () => changeFilter(app, { offset: Math.max(0, filter.offset - PAGE_SIZE) });
  getElement("worklist-next").onclick = () => changeFilter(app, { offset: filter.offset + PAGE_SIZE });
  getElement("step-new").onclick = () => stepThroughCases(app, "new");
  getElement("step-needs-approval").onclick = () => stepThroughCases(app, "needs_approval");
  setInterval(() => getElement("worklist-dialog").open && !isLoading && refreshWorklist(app), REFRESH_INTERVAL_MS);
}
