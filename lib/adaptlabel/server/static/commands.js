// Commands, and the keys and buttons that run them. A button names its command in `data-command`.

import { approveCase, downloadMask, openNextCase } from "./case_workflow.js";
import { getElement } from "./dom.js";
import { CLASS_KEY_COUNT } from "./editing/questions.js";
import { showMessage } from "./notifications.js";
import { stepLesion } from "./panels/lesions.js";
import { openModelDialog } from "./panels/model_dialog.js";
import { selectTab } from "./panels/tabs.js";
import { openWorklistDialog } from "./panels/worklist_dialog.js";

const ZOOM_FACTOR = 1.25;
const WINDOW_STEP = 0.06;
const FAST_STEP_VOXELS = 8;
const LAYERS = ["mask", "changes", "uncertainty", "saliency"];
const TOOL_KEYS = { q: "answer", f: "fix", b: "brush", e: "eraser", o: "outline", r: "relabel", v: "navigate" };
const ARROW_STEPS = { arrowleft: [-1, 0], arrowright: [1, 0], arrowup: [0, -1], arrowdown: [0, 1] };

// These work while no case is open.
const GLOBAL_COMMANDS = {
  nextCase: openNextCase,
  openWorklist: openWorklistDialog,
  openModel: openModelDialog,
  openHelp: () => getElement("help-dialog").showModal(),
};

const CASE_COMMANDS = {
  approve: approveCase,
  download: downloadMask,
  undo: (app) => app.undo(),
  redo: (app) => app.redo(),
  learn: (app) => app.learnNow(),
  applyTool: ({ tools, questions }) => (tools.active === "answer" ? questions.agree() : tools.applyAtCrosshair()),
  confirm: (app) => (app.tools.hasOpenOutline ? app.tools.fillOutline() : CASE_COMMANDS.applyTool(app)),
  cancel: (app) => (app.tools.hasOpenOutline ? app.tools.discardOutline() : app.selectTool("answer")),
  skip: ({ tools, questions }) => tools.active === "answer" && questions.skip(),
  grow: ({ tools, questions }) => (tools.active === "answer" ? questions.moveBorder(true) : tools.resizeBrush(1)),
  shrink: ({ tools, questions }) => (tools.active === "answer" ? questions.moveBorder(false) : tools.resizeBrush(-1)),
  nextSlice: ({ viewer }) => viewer.scroll(viewer.mainViewport.plane, 1),
  previousSlice: ({ viewer }) => viewer.scroll(viewer.mainViewport.plane, -1),
  nextPlane: ({ viewer }) => viewer.showNextPlane(),
  zoomIn: ({ viewer }) => viewer.zoom(ZOOM_FACTOR),
  zoomOut: ({ viewer }) => viewer.zoom(1 / ZOOM_FACTOR),
  fitTarget: ({ viewer }) => viewer.fitTarget(),
  fitScan: ({ viewer }) => viewer.fitScan(),
  lowerLevel: ({ viewer }) => viewer.adjustWindow(-WINDOW_STEP, 1),
  raiseLevel: ({ viewer }) => viewer.adjustWindow(WINDOW_STEP, 1),
  narrowWindow: ({ viewer }) => viewer.adjustWindow(0, 1 / (1 + WINDOW_STEP)),
  widenWindow: ({ viewer }) => viewer.adjustWindow(0, 1 + WINDOW_STEP),
  toggleMask: ({ viewer }) => (viewer.layer = viewer.layer === "none" ? "mask" : "none"),
  nextLayer: ({ viewer }) => (viewer.layer = LAYERS[(LAYERS.indexOf(viewer.layer) + 1) % LAYERS.length]),
  nextLesion: (app) => stepLesion(app, 1),
  previousLesion: (app) => stepLesion(app, -1),
  searchClasses: () => {
    selectTab("classes");
    getElement("class-search").select();
  },
};

const COMMANDS_BY_KEY = {
  " ": "applyTool",
  enter: "confirm",
  escape: "cancel",
  s: "skip",
  "+": "grow",
  "=": "grow",
  "-": "shrink",
  u: "undo",
  "ctrl+z": "undo",
  y: "redo",
  "ctrl+y": "redo",
  "ctrl+shift+z": "redo",
  l: "learn",
  a: "approve",
  n: "nextCase",
  d: "download",
  w: "openWorklist",
  "?": "openHelp",
  pageup: "nextSlice",
  pagedown: "previousSlice",
  p: "nextPlane",
  z: "zoomIn",
  x: "zoomOut",
  t: "fitTarget",
  g: "fitScan",
  "[": "lowerLevel",
  "]": "raiseLevel",
  ",": "narrowWindow",
  ".": "widenWindow",
  m: "toggleMask",
  h: "nextLayer",
  j: "nextLesion",
  k: "previousLesion",
  "/": "searchClasses",
};
// A held key must not agree with a whole round, or approve a series of cases.
const REPEATABLE_KEYS = /^(arrow|page|[zx[\],.]$)/;
// A focused control needs these for itself.
const CONTROL_KEYS = /^( |enter|arrow|page)/;

function runNamedCommand(app, name) {
  app.runCommand(CASE_COMMANDS[name] ?? GLOBAL_COMMANDS[name], { needsCase: name in CASE_COMMANDS });
}

/** In the Answer tool a digit answers the question. In every other tool it selects the class. */
function handleDigit(app, digit) {
  const labelClass = app.questions.keyClasses[digit];
  const isOutlineKey = app.tools.active === "answer" && app.questions.outlines && digit >= CLASS_KEY_COUNT;
  if (isOutlineKey) app.questions.chooseOutline(digit - CLASS_KEY_COUNT);
  else if (!labelClass) showMessage(`No class has the key ${digit}.`);
  else if (app.tools.active === "answer") app.questions.fill(labelClass);
  else app.classes.selected = labelClass;
}

function moveCrosshair({ viewer, tools }, [rightStep, downStep], stepSize) {
  tools.hoverPoint = null;
  viewer.stepCrosshair(rightStep * stepSize, downStep * stepSize);
}

/** Return a function that runs the command of a keyboard `event`, or null if the key has none. */
function findKeyHandler(app, event, key) {
  if (event.ctrlKey || event.metaKey) {
    const name = COMMANDS_BY_KEY[`ctrl+${event.shiftKey ? "shift+" : ""}${key}`];
    return name ? () => runNamedCommand(app, name) : null;
  }
  if (/^\d$/.test(key)) return () => app.runCommand(() => handleDigit(app, Number(key)));
  if (key in COMMANDS_BY_KEY) return () => runNamedCommand(app, COMMANDS_BY_KEY[key]);
  if (key in TOOL_KEYS) return () => app.runCommand(() => app.selectTool(TOOL_KEYS[key]));
  if (key in ARROW_STEPS) {
    return () => app.runCommand(() => moveCrosshair(app, ARROW_STEPS[key], event.shiftKey ? FAST_STEP_VOXELS : 1));
  }
  return null;
}

function handleKey(app, event) {
  const key = event.key.toLowerCase();
  if (event.altKey || document.querySelector("dialog[open]")) return;
  if (event.target !== document.body) {
    const isTextField = event.target.matches("input[type=text], input[type=search], input[type=number]");
    if (key === "escape" || (key === "enter" && isTextField)) event.target.blur();
    if (key === "escape" || isTextField || CONTROL_KEYS.test(key)) return;
  }
  const handler = findKeyHandler(app, event, key);
  if (!handler) return;
  event.preventDefault();
  if (!event.repeat || REPEATABLE_KEYS.test(key)) handler();
}

function handleClick(app, event) {
  const { command, tool } = event.target.closest("[data-command], [data-tool]")?.dataset ?? {};
  if (command) runNamedCommand(app, command);
  if (tool) app.runCommand(() => app.selectTool(tool));
  // After a click by mouse, Space must apply the tool and not press that control again.
  const isMouseClick = event.detail > 0;
  const isClickedControl = document.activeElement.matches("button, a, [type=range], [type=checkbox]");
  if (isMouseClick && isClickedControl && !document.querySelector("dialog[open]")) document.activeElement.blur();
}

export function bindCommands(app) {
  addEventListener("keydown", (event) => handleKey(app, event));
  addEventListener("click", (event) => handleClick(app, event));
  for (const dialog of document.querySelectorAll("dialog")) {
    dialog.addEventListener("close", () => !document.querySelector("dialog[open]") && document.activeElement.blur());
  }
}
