// HTTP requests to the server.

const NAME_STORAGE_KEY = "expert";
export const CONFLICT_STATUS = 409;
// A request that fails with one of these cannot succeed when it is repeated.
const PERMANENT_STATUSES = [400, 404, CONFLICT_STATUS, 413, 422];

export class RequestError extends Error {
  /** `status` is the HTTP status, or null if the server did not respond. */
  constructor(message, status) {
    super(message);
    this.status = status;
    this.isPermanent = PERMANENT_STATUSES.includes(status);
  }
}

export function getAnnotatorName() {
  return localStorage.getItem(NAME_STORAGE_KEY) ?? "";
}

export function setAnnotatorName(name) {
  localStorage.setItem(NAME_STORAGE_KEY, name);
}

/**
 * Send a request, and return the response.
 * @param {string} route The absolute path of a public route, or the name of a private one under /review/api/.
 * @param {object} query Query parameters.
 * @param {object} options `body` is a Blob or a JSON value, and `signal` an AbortSignal.
 * @throws {RequestError} If the server cannot be reached or returns an error status.
 */
export async function sendRequest(method, route, query = {}, { body, signal } = {}) {
  const parameters = new URLSearchParams({ client_id: getAnnotatorName(), ...query });
  const isJson = body !== undefined && !(body instanceof Blob);
  const headers = isJson ? { "Content-Type": "application/json" } : {};
  const options = { method, headers, signal, cache: "no-store", body: isJson ? JSON.stringify(body) : body };
  const path = route.startsWith("/") ? route : `/review/api/${route}`;
  let response;
  try {
    response = await fetch(`${path}?${parameters}`, options);
  } catch {
    throw new RequestError("The server cannot be reached.", null);
  }
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  const message = typeof detail === "string" ? detail : `The server returned status ${response.status}.`;
  throw new RequestError(message, response.status);
}

export async function getJson(route, query, options) {
  const response = await sendRequest("GET", route, query, options);
  return response.json();
}

export async function postJson(route, query, body) {
  const response = await sendRequest("POST", route, query, { body });
  return response.json();
}

export async function getBuffer(route, query, options) {
  const response = await sendRequest("GET", route, query, options);
  return response.arrayBuffer();
}

/** Lease case `caseId` to this user, unless somebody else has it. */
export async function acquireLease(caseId) {
  try {
    await postJson("/lease", { image: caseId });
  } catch (error) {
    if (error.status !== CONFLICT_STATUS) throw error;
  }
}
