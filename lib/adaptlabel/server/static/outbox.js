// An ordered queue of changes that the server has not acknowledged. It is kept in localStorage, so it survives a reload.

import { getAnnotatorName, postJson } from "./api.js";

const STORAGE_PREFIX = "outbox:";
const RETRY_INTERVAL_MS = 1000;

export class Outbox {
  /** The error of the last attempt to send, or null if it succeeded. */
  error = null;
  #entries;
  #callbacks = new Map();
  #attempt = null;
  #retryTimer = null;
  #unpersistedKeys = new Set();
  #onChange;
  #onRejection;

  /** `onRejection(error)` is called for an entry that the server refuses permanently. */
  constructor({ onChange, onRejection }) {
    this.#onChange = onChange;
    this.#onRejection = onRejection;
    const keys = Object.keys(localStorage).filter((key) => key.startsWith(STORAGE_PREFIX));
    this.#entries = keys.map((key) => JSON.parse(localStorage.getItem(key)));
    this.#entries.sort((first, second) => first.order - second.order);
  }

  get length() {
    return this.#entries.length;
  }

  /** Whether closing the page now would lose nothing. */
  get isPersisted() {
    return this.#unpersistedKeys.size === 0;
  }

  /**
   * Queue a POST request.
   * @param {object} request `route`, `query` and `body`. With `annotationKey`, the key of an earlier entry, the
   *   query gets the `annotation_id` from that entry's response.
   * @param {function} onResponse Called with the response's JSON, or with null if the request was refused.
   * @returns {string} The entry's key.
   */
  enqueue(request, onResponse) {
    const order = Math.max(Date.now(), (this.#entries.at(-1)?.order ?? 0) + 1);
    const query = { ...request.query, client_id: getAnnotatorName() };
    const entry = {
      ...request,
      query,
      order,
      key: STORAGE_PREFIX + crypto.getRandomValues(new Uint32Array(2)).join("-"),
    };
    this.#entries.push(entry);
    this.#callbacks.set(entry.key, onResponse);
    this.#persist(entry);
    this.#startAttempt();
    this.#onChange();
    return entry.key;
  }

  /** Wait until the queue is empty. Throws the request's error if an entry cannot be sent now. */
  async flush() {
    while (this.length) {
      await this.#startAttempt();
      if (this.error) throw this.error;
    }
  }

  #startAttempt() {
    clearTimeout(this.#retryTimer);
    this.#attempt ??= this.#sendEntries().finally(() => {
      this.#attempt = null;
      if (this.length) this.#retryTimer = setTimeout(() => this.#startAttempt(), RETRY_INTERVAL_MS);
      this.#onChange();
    });
    return this.#attempt;
  }

  async #sendEntries() {
    while (this.length) {
      const [entry] = this.#entries;
      let response = null;
      try {
        response = await postJson(entry.route, entry.query, entry.body);
      } catch (error) {
        if (!error.isPermanent) {
          this.error = error;
          return;
        }
        this.#onRejection(error);
      }
      this.error = null;
      this.#complete(entry, response);
    }
  }

  #complete(entry, response) {
    this.#entries.shift();
    for (const dependent of this.#entries.filter(({ annotationKey }) => annotationKey === entry.key)) {
      if (response?.annotation_id) dependent.query.annotation_id = response.annotation_id;
      this.#persist(dependent);
    }
    localStorage.removeItem(entry.key);
    this.#unpersistedKeys.delete(entry.key);
    this.#callbacks.get(entry.key)?.(response);
    this.#callbacks.delete(entry.key);
    this.#onChange();
  }

  #persist(entry) {
    try {
      localStorage.setItem(entry.key, JSON.stringify(entry));
    } catch {
      // The storage quota is exceeded. The entry is still sent, and the page warns before it is closed.
      this.#unpersistedKeys.add(entry.key);
    }
  }
}
