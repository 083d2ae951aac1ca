// The message line, and confirmation dialogs.

import { getElement, setText } from "./dom.js";

export function showMessage(text) {
  setText("message", text);
  getElement("message").className = "";
}

export function showError(error) {
  setText("message", error.message);
  getElement("message").className = error.status === null ? "error connection-error" : "error";
}

/** Remove the message if it reports that the server cannot be reached. */
export function clearConnectionError() {
  if (getElement("message").classList.contains("connection-error")) showMessage("");
}

/** Show a modal dialog, and resolve to whether the user chose `confirmText`. */
export function askConfirmation({ title, text, confirmText, cancelText = "Cancel" }) {
  const dialog = getElement("confirm-dialog");
  setText("confirm-title", title);
  setText("confirm-text", text);
  setText("confirm-accept", confirmText);
  setText("confirm-cancel", cancelText);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "accept"), { once: true });
  });
}
