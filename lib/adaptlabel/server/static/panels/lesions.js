// The Lesions tab: the connected components of the selected class.

import { listComponents } from "../data/components.js";
import { createButton, createElement, formatCount, formatVolume, renderChildren, setText } from "../dom.js";
import { showMessage } from "../notifications.js";
import { Memo } from "../viewer/slice_renderer.js";
import { isTabSelected, selectTab } from "./tabs.js";

const MAX_LISTED_COUNT = 200;
const listMemo = new Memo();
let lesionList = { lesions: [], currentIndex: -1 };

/** Return the selected class's components, and the index of the one last visited. Not recomputed during a stroke. */
function getLesionList({ session, classes, tools }) {
  if (tools.isDragging) return lesionList;
  const { mask } = session;
  const { value } = classes.selected;
  lesionList = listMemo.get([mask, mask.version, value], () => ({
    lesions: value ? listComponents(mask, value) : [],
    currentIndex: -1,
  }));
  return lesionList;
}

function goToLesion(app, index) {
  const list = getLesionList(app);
  const { voxel, box } = list.lesions[index];
  list.currentIndex = index;
  if (app.tools.active === "answer") app.selectTool("navigate");
  app.viewer.focusOn(voxel, box);
}

/** Go to the next (`step` 1) or the previous (`step` -1) lesion. */
export function stepLesion(app, step) {
  selectTab("lesions");
  const { lesions, currentIndex } = getLesionList(app);
  if (lesions.length)
    goToLesion(app, (Math.max(currentIndex, step > 0 ? -1 : 0) + step + lesions.length) % lesions.length);
  else showMessage(`The mask has no region of ${app.classes.selected.name}.`);
}

function createLesionRow(app, { voxelCount, box: [low, high] }, index, isCurrent) {
  const { spacing, voxelVolumeMl } = app.session.geometry;
  const extents = spacing.map((size, axis) => ((high[axis] - low[axis] + 1) * size).toFixed(0));
  const button = createButton("", () => app.runCommand(() => goToLesion(app, index)), {
    className: "row-button",
    ariaPressed: String(isCurrent),
  });
  const title = createElement("b", {}, `${index + 1}. ${formatVolume(voxelCount * voxelVolumeMl)}`);
  button.append(createElement("span", {}, title, createElement("small", {}, `${extents.join(" × ")} mm`)));
  return createElement("li", {}, button);
}

export function renderLesions(app) {
  if (!app.session || !isTabSelected("lesions")) return;
  const { lesions, currentIndex } = getLesionList(app);
  const listedLesions = lesions.slice(0, MAX_LISTED_COUNT);
  const remark = lesions.length > MAX_LISTED_COUNT ? ` The largest ${MAX_LISTED_COUNT} are listed.` : "";
  setText(
    "lesion-summary",
    `${formatCount(lesions.length, "connected region")} of ${app.classes.selected.name}.${remark}`,
  );
  renderChildren("lesion-list", [listedLesions, currentIndex], () =>
    listedLesions.map((lesion, index) => createLesionRow(app, lesion, index, index === currentIndex)),
  );
}
