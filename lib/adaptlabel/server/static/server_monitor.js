// Polls the server, for the connection state and for what others and the background worker have done.

import { getJson } from "./api.js";
import { clearConnectionError } from "./notifications.js";

const POLL_INTERVAL_MS = 1000;
const LEARNING_POLL_INTERVAL_MS = 250;
const POLL_TIMEOUT_MS = 10_000;

export class ServerMonitor {
  /** The last response of /review/api/state. Its `case` is null unless it is about the open case. */
  state = null;
  /** The error of the last poll, or null if it succeeded. */
  error = null;
  #app;
  #timer = null;
  #pollCount = 0;

  constructor(app) {
    this.#app = app;
  }

  /** Poll now, and keep polling. */
  async poll() {
    clearTimeout(this.#timer);
    const pollNumber = ++this.#pollCount;
    const { session } = this.#app;
    const query = session ? { image: session.caseId } : {};
    const signal = AbortSignal.timeout(POLL_TIMEOUT_MS);
    const result = await getJson("state", query, { signal }).then(
      (state) => ({ state }),
      (error) => ({ error }),
    );
    if (pollNumber !== this.#pollCount) return;
    const isReconnected = this.error !== null && !result.error;
    this.error = result.error ?? null;
    if (result.state && session === this.#app.session) {
      this.state = result.state;
      clearConnectionError();
      this.#app.handleServerState(this.state, isReconnected);
    }
    const expectsMaskSoon = this.state?.case?.learning && !this.state.slow && !this.error;
    const interval = expectsMaskSoon ? LEARNING_POLL_INTERVAL_MS : POLL_INTERVAL_MS;
    this.#timer = setTimeout(() => this.poll(), interval);
    this.#app.requestRender();
  }
}
