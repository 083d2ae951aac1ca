// The display controls above the views, and the legend and readout on the main view.

import { createElement, formatVolume, getElement, renderChildren, setText } from "../dom.js";
import { showError } from "../notifications.js";

// In Hounsfield units.
const CT_PRESETS = {
  "CT abdomen": { level: 40, width: 400 },
  "CT liver": { level: 60, width: 160 },
  "CT lung": { level: -600, width: 1500 },
  "CT bone": { level: 400, width: 1800 },
  "CT brain": { level: 40, width: 80 },
};
const HEATMAP_LEGENDS = { uncertainty: ["Certain", "Uncertain"], saliency: ["No influence", "Strong influence"] };
const CHANGE_NAMES = ["added", "removed", "relabeled"];

function roundForDisplay(value) {
  return Number(value.toPrecision(4));
}

function selectChannel(app, channel) {
  app.session.selectChannel(channel);
  app.resetWindow();
  app.loadImage().catch(showError);
}

export function bindViewControls(app) {
  const { viewer } = app;

  function bindControl(id, applyValue) {
    const control = getElement(id);
    control.oninput = () => app.runCommand(() => applyValue(control.value));
    // After a choice by mouse, the list would keep the focus, and take the arrow keys and Space.
    if (control.matches("select")) {
      control.onpointerdown = () => (control.onchange = () => control.blur());
      control.onkeydown = () => (control.onchange = null);
    }
  }

  getElement("window-preset").append(...Object.keys(CT_PRESETS).map((name) => createElement("option", {}, name)));
  bindControl("window-preset", (name) => (name === "auto" ? app.resetWindow() : (viewer.window = CT_PRESETS[name])));
  bindControl("window-level", (text) => text && (viewer.window = { ...viewer.window, level: Number(text) }));
  bindControl(
    "window-width",
    (text) => Number(text) > 0 && (viewer.window = { ...viewer.window, width: Number(text) }),
  );
  bindControl("layer", (layer) => (viewer.layer = layer));
  bindControl("mask-style", (maskStyle) => (viewer.maskStyle = maskStyle));
  bindControl("opacity", (text) => (viewer.opacity = Number(text)));
  bindControl("channel", (text) => selectChannel(app, Number(text)));
  bindControl("slice-index", (text) => viewer.setSlice(viewer.mainViewport.plane, Number(text)));
  for (const viewport of viewer.planeViewports) {
    viewport.element.querySelector("button").onclick = () => app.runCommand(() => viewer.setMainPlane(viewport.plane));
  }
}

function getPresetName({ viewer, session }) {
  const [low, high] = session.image.intensity.window;
  if (viewer.window.level === (low + high) / 2 && viewer.window.width === high - low) return "auto";
  return Object.keys(CT_PRESETS).find((name) => CT_PRESETS[name] === viewer.window) ?? "custom";
}

function createLegend({ viewer, session }) {
  const { layer } = viewer;
  if (layer === "none") return ["The mask is hidden. M shows it."];
  if (layer === "changes") {
    if (!session.changes) return ["The mask has not been updated yet."];
    return CHANGE_NAMES.map((name, index) => {
      const volume = formatVolume(session.changes.voxelCounts[index + 1] * session.geometry.voxelVolumeMl);
      return createElement("span", {}, createElement("span", { className: `swatch ${name}` }), `${volume} ${name}`);
    });
  }
  if (!session.heatmaps.get(layer))
    return [createElement("span", { className: "spinner" }), `Computing the ${layer} map…`];
  const [lowText, highText] = HEATMAP_LEGENDS[layer];
  return [lowText, createElement("span", { className: "color-ramp" }), highText];
}

function formatReadout({ session, tools, classes }) {
  const voxel = tools.pointedVoxel;
  const intensity = session.image.getIntensity(voxel);
  const parts = [`Voxel ${voxel.join(", ")}`, classes.get(session.mask.getValue(voxel)).name];
  if (intensity !== null) parts.push(`intensity ${roundForDisplay(intensity)}`);
  return parts.join(" · ");
}

function setControlValue(id, value) {
  const control = getElement(id);
  const isBeingTyped = control === document.activeElement && control.type === "number";
  if (!isBeingTyped && control.value !== String(value)) control.value = value;
}

export function renderViewControls(app) {
  const { viewer, session } = app;
  if (!session) return;
  const { plane } = viewer.mainViewport;
  const { channels } = session.scanInfo;
  renderChildren("channel", channels.length, () =>
    channels.map((_, index) => createElement("option", { value: index }, `Channel ${index + 1}`)),
  );
  getElement("channel").hidden = channels.length === 1;
  getElement("slice-index").max = plane.sliceCount - 1;
  setControlValue("channel", session.image.channel);
  setControlValue("slice-index", viewer.crosshair[plane.normalAxis]);
  setControlValue("window-preset", getPresetName(app));
  setControlValue("window-level", roundForDisplay(viewer.window.level));
  setControlValue("window-width", roundForDisplay(viewer.window.width));
  setControlValue("layer", viewer.layer);
  setText("readout", formatReadout(app));
  getElement("legend").hidden = viewer.layer === "mask";
  const legendState = [viewer.layer, session.changes?.voxelCounts, Boolean(session.heatmaps.get(viewer.layer))];
  if (viewer.layer !== "mask") renderChildren("legend", legendState, () => createLegend(app));
}
