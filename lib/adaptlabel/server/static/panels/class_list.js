// The Classes tab: select, search, hide and lock classes, and declare one absent.

import {
  createButton,
  createElement,
  createSwatch,
  formatVolume,
  getElement,
  renderChildren,
  setText,
} from "../dom.js";
import { isTabSelected } from "./tabs.js";

function listMatchingClasses(classes) {
  const searchText = getElement("class-search").value.trim().toLowerCase();
  return classes.all.filter(({ name }) => name.toLowerCase().includes(searchText));
}

export function bindClassList(app) {
  const searchInput = getElement("class-search");
  searchInput.oninput = () => app.requestRender();
  searchInput.onkeydown = (event) => {
    if (event.key !== "Enter") return;
    app.runCommand(({ classes }) => (classes.selected = listMatchingClasses(classes)[0] ?? classes.selected));
    searchInput.value = "";
  };
}

/** Return a function that takes back the absence of `labelClass`, or null if it is not declared absent. */
function findRestoreCommand(app, labelClass) {
  const { session, records } = app;
  if (session.mask.voxelCounts[labelClass.value] > 0) return null;
  const action = session.undoStack.findLast(({ absent }) => absent?.includes(labelClass.name));
  if (action) return () => app.revertAction(action);
  const annotation = records.annotations.findLast(({ absent }) => absent.includes(labelClass.name));
  return annotation ? () => app.removeAnnotation(annotation.id) : null;
}

function createToggle(app, { icon, label, isPressed, command }) {
  const properties = {
    className: `icon-button ${icon}`,
    title: label,
    ariaLabel: label,
    ariaPressed: String(isPressed),
  };
  return createButton("", () => app.runCommand(command), properties);
}

function createClassRow(app, labelClass) {
  const { classes } = app;
  const { name, value, color, isHidden, isLocked } = labelClass;
  const selectButton = createButton("", () => app.runCommand(() => (classes.selected = labelClass)), {
    className: "row-button",
    title: name,
    ariaPressed: String(labelClass === classes.selected),
  });
  const volumeText = createElement("small", { id: `class-volume-${value}` });
  selectButton.append(createSwatch(color), createElement("span", {}, createElement("b", {}, name), volumeText));
  const row = createElement("li", {}, selectButton);
  if (!value) return row;
  const isAbsent = findRestoreCommand(app, labelClass) !== null;
  const toggleAbsence = () => (findRestoreCommand(app, labelClass) ?? (() => app.declareAbsent(labelClass)))();
  row.append(
    createButton(isAbsent ? "Restore" : "Absent", () => app.runCommand(toggleAbsence), {
      className: "small",
      disabled: isLocked,
      title: isAbsent ? `Take back that ${name} is absent` : `Declare that ${name} is not in this scan`,
    }),
    createToggle(app, {
      icon: "eye",
      label: `Hide ${name}`,
      isPressed: isHidden,
      command: () => classes.setHidden(labelClass, !isHidden),
    }),
    createToggle(app, {
      icon: "lock",
      label: `Lock ${name}`,
      isPressed: isLocked,
      command: () => (labelClass.isLocked = !isLocked),
    }),
  );
  return row;
}

function describeMask({ label, version, trust, change }) {
  if (label) return `The mask is revision ${label.id} of the label, with any later edits.`;
  const sentences = [`Mask by model version ${version ?? 0}.`];
  if (trust !== undefined) sentences.push(`Estimated Dice ${trust.toFixed(0)}.`);
  if (change !== undefined) sentences.push(`The last update changed ${change}% of it.`);
  return sentences.join(" ");
}

export function renderClassList(app) {
  const { session, classes } = app;
  if (!session || !isTabSelected("classes")) return;
  const matches = listMatchingClasses(classes);
  const absentClasses = matches.filter((labelClass) => labelClass.value && findRestoreCommand(app, labelClass));
  renderChildren("class-list", [matches, absentClasses, classes.selected.value], () =>
    matches.map((labelClass) => createClassRow(app, labelClass)),
  );
  for (const labelClass of matches.filter(({ value }) => value)) {
    const volume = formatVolume(session.mask.voxelCounts[labelClass.value] * session.geometry.voxelVolumeMl);
    setText(`class-volume-${labelClass.value}`, absentClasses.includes(labelClass) ? "declared absent" : volume);
  }
  setText("mask-origin", describeMask(session.info));
}
