// Calls the API with the team's key.

import { getKey, signOut } from "./key.js";

/** A failed request. Its status is 0 if there was no answer. */
export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** Fetch, and throw an `ApiError` with the server's own message unless the reply is a success. */
export async function checkedFetch(url, options) {
  const reply = await fetch(url, { cache: "no-store", redirect: "error", ...options }).catch((error) => {
    if (options.signal?.aborted) throw error;
    throw new ApiError(0, "The stack does not answer. Check your connection, and that your address is in allow_from.");
  });
  if (reply.ok) return reply;
  const body = await reply.json().catch(() => null);
  throw new ApiError(reply.status, body?.message ?? `The stack answered ${reply.status}.`);
}

/** Send a request to the API, and return its `Response`. Empty values are left out of the query. */
export async function request(method, path, { query = {}, body, signal, key } = {}) {
  const search = String(
    new URLSearchParams(Object.entries(query).filter(([, value]) => value != null && value !== "")),
  );
  const headers = { "X-API-Key": key ?? getKey() ?? "", "Content-Type": "application/json" };
  try {
    const url = search ? `${path}?${search.replaceAll("+", "%20")}` : path;
    return await checkedFetch(url, { method, headers, body: body && JSON.stringify(body), signal });
  } catch (error) {
    if (error.status === 401 && key === undefined && getKey()) signOut(error.message);
    throw error;
  }
}

export async function get(path, query, signal) {
  return (await request("GET", path, { query, signal })).json();
}

/** Return one page of a list: its items, and the token of the next page or null. */
export async function getPage(path, query, signal) {
  const reply = await request("GET", path, { query, signal });
  return { items: await reply.json(), nextToken: reply.headers.get("x-next-token") };
}

/** A tag for paths that escapes what is put in them, as in path`/runs/${id}`. */
export function path(parts, ...values) {
  return String.raw(parts, ...values.map(encodeURIComponent));
}

/** Wait between two polls, and then until the tab is visible. Throw if the signal aborts. */
export async function pause(seconds, signal) {
  do {
    await new Promise((resolve) => setTimeout(resolve, seconds * 1000));
    signal.throwIfAborted();
  } while (document.hidden);
}

/** Return whether a poll that failed is worth repeating. */
export function isTemporary(error) {
  return error instanceof ApiError && (error.status === 0 || error.status === 429 || error.status >= 502);
}
