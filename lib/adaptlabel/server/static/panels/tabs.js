// The tabs of the side panel.

import { getElement } from "../dom.js";

export function isTabSelected(name) {
  return !getElement(`${name}-panel`).hidden;
}

export function selectTab(name) {
  for (const button of getElement("tabs").children) {
    const isSelected = button.dataset.tab === name;
    button.ariaSelected = String(isSelected);
    getElement(`${button.dataset.tab}-panel`).hidden = !isSelected;
  }
}

export function bindTabs(app) {
  for (const button of getElement("tabs").children) {
    button.onclick = () => {
      selectTab(button.dataset.tab);
      app.requestRender();
    };
  }
}
