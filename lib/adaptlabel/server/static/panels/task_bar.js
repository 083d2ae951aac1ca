// The bar under the views: what the active tool does, and its controls.

import { createButton, createElement, createSwatch, getElement, renderChildren, setText } from "../dom.js";

// Three rounds are typical of a case.
const TYPICAL_ANSWER_COUNT = 48;

export function bindTaskBar(app) {
  getElement("brush-size").oninput = (event) =>
    app.runCommand(() => (app.tools.brushDiameter = event.target.valueAsNumber));
  getElement("brush-sphere").onchange = (event) =>
    app.runCommand(() => (app.tools.isSphereBrush = event.target.checked));
}

/** Return the title and the instruction of the Answer tool. */
function describeQuestion({ questions, session, classes }) {
  if (questions.current) {
    const number = questions.answeredCount + questions.skippedCount + 1;
    const [question, instruction] = questions.isChoosingOutline
      ? [
          `which outline of ${classes.get(questions.outlines.labelValue).name} fits best?`,
          "It need not be exact. If none is close, answer for the yellow box alone, or skip.",
        ]
      : [
          "is the mask right inside the yellow box?",
          "If it is partly wrong, move the border or paint in the box, then agree.",
        ];
    const settledHint = "The mask has settled: more answers are unlikely to help. Correct what is left, then approve.";
    return [`Question ${number}: ${question}`, session.info.worth_asking === false ? settledHint : instruction];
  }
  if (session.info.label)
    return ["A case with a label has no questions", "Correct it with the tools on the left, then approve."];
  return ["No question is waiting", "Scroll through the mask, correct it with the tools on the left, then approve."];
}

/** Return the title and the instruction of the active tool. */
function describeTool(app) {
  const { name, value } = app.classes.selected;
  const descriptions = {
    fix: [
      `Fix: click a region that should be ${name}`,
      "The similar tissue around the click gets the selected class, in all slices.",
    ],
    brush: [`Brush: drag to paint ${name}`, "Exactly what you paint changes."],
    eraser: ["Eraser: drag to remove labels", "Exactly what you paint changes. Locked and hidden classes stay."],
    outline: [
      `Outline: draw around an area to fill it with ${name}`,
      "By keyboard, Space adds a corner at the crosshair and Enter fills.",
    ],
    relabel: value
      ? [`Relabel: click a connected region to make it ${name}`, "Select background to remove regions."]
      : ["Relabel: click a connected region to remove it", "Select a class to relabel regions instead."],
    navigate: [
      "Navigate: click to move the crosshair",
      "Scroll through the mask. Correct it with the tools on the left, then approve.",
    ],
  };
  return descriptions[app.tools.active] ?? describeQuestion(app);
}

function renderClassButtons(app, isAnswering) {
  const { questions, classes } = app;
  const { keyClasses } = questions;
  const selectedValue = isAnswering ? null : classes.selected.value;
  const id = isAnswering ? "answer-classes" : "paint-classes";
  renderChildren(id, [keyClasses.map(({ value }) => value), selectedValue], () =>
    keyClasses.map((labelClass, digit) => {
      const command = isAnswering ? () => app.questions.fill(labelClass) : () => (classes.selected = labelClass);
      const button = createButton("", () => app.runCommand(command));
      if (!isAnswering) button.ariaPressed = String(labelClass.value === selectedValue);
      button.append(createElement("kbd", {}, digit), createSwatch(labelClass.color), labelClass.name);
      return button;
    }),
  );
}

function renderAnswerProgress({ questions }) {
  getElement("answer-progress").value = questions.answeredCount / TYPICAL_ANSWER_COUNT;
  getElement("answer-progress").title =
    `${questions.answeredCount} answers. About ${TYPICAL_ANSWER_COUNT} are typical.`;
}

export function renderTaskBar(app) {
  const { tools, questions, session } = app;
  for (const button of document.querySelectorAll("[data-tool]")) {
    button.ariaPressed = String(button.dataset.tool === tools.active);
  }
  if (!session) return;
  const [title, hint] = describeTool(app);
  setText("prompt", title);
  setText("hint", hint);
  const isAnswering = tools.active === "answer" && questions.current !== null;
  const usesClass = !["answer", "eraser", "navigate"].includes(tools.active);
  getElement("answer-controls").hidden = !isAnswering;
  getElement("answer-class-row").hidden = !isAnswering;
  getElement("answer-progress").hidden = !isAnswering;
  getElement("paint-class-row").hidden = !usesClass;
  getElement("navigation-help").hidden = isAnswering || tools.hasBrush;
  getElement("brush-controls").hidden = !tools.hasBrush;
  getElement("brush-size").value = tools.brushDiameter;
  setText("brush-size-text", `${tools.brushDiameter} voxels`);
  getElement("main-view").dataset.activeTool = tools.active;
  if (isAnswering) setText("border-class", `Border of ${questions.borderClass.name}`);
  renderClassButtons(app, isAnswering);
  renderAnswerProgress(app);
}
