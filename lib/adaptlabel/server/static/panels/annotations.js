// The Edits tab: the case's stored answers and corrections.

import { createButton, createElement, formatAnnotator, formatCount, formatTime, renderChildren } from "../dom.js";
import { isTabSelected } from "./tabs.js";

function describeAnnotation({ correction, point_counts, absent }) {
  if (absent.length) return `Absent: ${absent.join(", ")}`;
  return `${correction ? "Correction" : "Answer"}: ${Object.keys(point_counts).join(", ")}`;
}

function goToAnnotation(app, voxel) {
  if (app.tools.active === "answer") app.selectTool("navigate");
  app.viewer.focusOn(voxel, [voxel, voxel]);
}

function createAnnotationRow(app, annotation) {
  const { id, client_id, time, first_point, point_counts } = annotation;
  const title = describeAnnotation(annotation);
  const pointCount = Object.values(point_counts).reduce((sum, count) => sum + count, 0);
  const details = `${formatAnnotator(client_id)}, ${formatTime(time)}`;
  const goToButton = createButton("", () => app.runCommand(() => goToAnnotation(app, first_point)), {
    className: "row-button",
    title: `${title} (${formatCount(pointCount, "voxel")}). ${details}`,
    disabled: first_point === null,
  });
  goToButton.append(createElement("span", {}, createElement("b", {}, title), createElement("small", {}, details)));
  const removeButton = createButton("Remove", () => app.runCommand(() => app.removeAnnotation(id)), {
    className: "small",
  });
  return createElement("li", {}, goToButton, removeButton);
}

export function renderAnnotations(app) {
  if (!isTabSelected("edits")) return;
  const { annotations } = app.records;
  renderChildren(
    "annotation-list",
    annotations.map(({ id }) => id),
    () => annotations.toReversed().map((annotation) => createAnnotationRow(app, annotation)),
  );
}
