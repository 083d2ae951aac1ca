// DOM construction and text formatting. Users' text only ever enters the document as text nodes.

const TIME_OPTIONS = { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" };
const TIME_FORMAT = new Intl.DateTimeFormat(undefined, TIME_OPTIONS);
const TIME_WITH_YEAR_FORMAT = new Intl.DateTimeFormat(undefined, { ...TIME_OPTIONS, year: "numeric" });

const renderedKeys = new WeakMap();

export function getElement(id) {
  return document.getElementById(id);
}

export function createElement(tagName, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

export function createButton(text, onClick, properties = {}) {
  return createElement("button", { type: "button", onclick: onClick, ...properties }, text);
}

export function createSwatch(color) {
  const swatch = createElement("span", { className: "swatch" });
  swatch.style.background = `rgb(${color})`;
  return swatch;
}

/** Set the text of element `id` if it differs, so that live regions announce each message once. */
export function setText(id, text) {
  const element = getElement(id);
  if (element.textContent !== text) element.textContent = text;
}

/**
 * Replace the children of element `id` by `createChildren()`, if `state` differs from that of the previous call.
 * The keyboard focus stays on the button at the same index.
 */
export function renderChildren(id, state, createChildren) {
  const container = getElement(id);
  const key = JSON.stringify(state);
  if (renderedKeys.get(container) === key) return;
  renderedKeys.set(container, key);
  const focusIndex = [...container.querySelectorAll("button")].indexOf(document.activeElement);
  container.replaceChildren(...createChildren());
  container.querySelectorAll("button")[focusIndex]?.focus();
}

export function formatCount(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

export function formatVolume(milliliters) {
  if (milliliters === 0 || milliliters >= 100) return `${milliliters.toFixed(0)} mL`;
  if (milliliters < 0.01) return "<0.01 mL";
  return `${milliliters.toFixed(milliliters < 1 ? 2 : 1)} mL`;
}

/** Format the ISO 8601 `timestamp` in the browser's time zone. */
export function formatTime(timestamp) {
  const date = new Date(timestamp);
  return (date.getFullYear() === new Date().getFullYear() ? TIME_FORMAT : TIME_WITH_YEAR_FORMAT).format(date);
}

export function formatAnnotator(annotator) {
  return annotator || "an unnamed user";
}

export function formatStatus(status) {
  return status.charAt(0).toUpperCase() + status.slice(1).replace("_", " ");
}
