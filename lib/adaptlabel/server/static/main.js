// The entry point of the review page.

import { ReviewApp } from "./app.js";
import { openCase, openNextCase } from "./case_workflow.js";
import { bindCommands } from "./commands.js";
import { renderAnnotations } from "./panels/annotations.js";
import { bindCandidateList, renderCandidateList } from "./panels/candidate_list.js";
import { bindClassList, renderClassList } from "./panels/class_list.js";
import { bindHeader, renderHeader } from "./panels/header.js";
import { renderLearning } from "./panels/learning.js";
import { renderLesions } from "./panels/lesions.js";
import { bindModelDialog } from "./panels/model_dialog.js";
import { renderNotices } from "./panels/notices.js";
import { renderRevisions } from "./panels/revisions.js";
import { bindTabs } from "./panels/tabs.js";
import { bindTaskBar, renderTaskBar } from "./panels/task_bar.js";
import { bindViewControls, renderViewControls } from "./panels/view_controls.js";
import { bindWorklistDialog } from "./panels/worklist_dialog.js";
import { bindPointerInput } from "./viewer/pointer_input.js";

export const app = new ReviewApp();

const binders = [bindCommands, bindHeader, bindTaskBar, bindViewControls, bindTabs, bindClassList];
for (const bind of [...binders, bindCandidateList, bindWorklistDialog, bindModelDialog]) bind(app);
for (const viewport of app.viewer.viewports) bindPointerInput(app, viewport);
app.addRenderers(renderHeader, renderNotices, renderTaskBar, renderLearning, renderViewControls);
app.addRenderers(renderCandidateList, renderClassList, renderAnnotations, renderLesions, renderRevisions);

addEventListener("pagehide", () => app.tools.commitStroke());
addEventListener("beforeunload", (event) => !app.outbox.isPersisted && event.preventDefault());

app.monitor.poll();
const requestedCaseId = new URLSearchParams(location.search).get("case");
if (requestedCaseId) openCase(app, requestedCaseId);
else openNextCase(app);
