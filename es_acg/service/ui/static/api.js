/** @file Requests to the JSON endpoints under `/_acg/page/`. */

const JPEG_BASE64_PREFIX = "/9j/";

/**
 * Returns a function that fetches one endpoint. Each call aborts the previous one, whose promise then never settles.
 * @param {"results" | "image"} endpoint The last segment of the path.
 * @returns {function(string): Promise<Object>} Takes a query string, and resolves to the view or to `{error}`.
 */
export function createFetcher(endpoint) {
  let latestController;
  return async (queryString) => {
    latestController?.abort();
    const controller = new AbortController();
    latestController = controller;
    const view = await fetchView(`_acg/page/${endpoint}?${queryString}`, controller.signal);
    return controller.signal.aborted ? new Promise(() => {}) : view;
  };
}

function buildDataUrl(base64) {
  const format = base64.startsWith(JPEG_BASE64_PREFIX) ? "jpeg" : "webp";
  return `data:image/${format};base64,${base64}`;
}

/** Returns the JSON at `path`, with `thumbnails` as a map of document id to data URL. On failure, returns `{error}`. */
async function fetchView(path, signal) {
  // `fetch` rejects a URL with credentials, which a relative URL inherits from http://user:password@host/.
  const url = new URL(path, location.origin + location.pathname);
  const response = await fetch(url, { signal }).catch(() => null);
  if (!response) {
    return { error: "The service does not respond. Check that es-acg serve is still running." };
  }
  const body = await response.json().catch(() => null);
  if (response.ok && body) {
    const entries = Object.entries(body.thumbnails).map(([documentId, base64]) => [documentId, buildDataUrl(base64)]);
    return { ...body, thumbnails: new Map(entries) };
  }
  if (response.status === 401) {
    return { error: "The engine requires a user name and password. Try again to log in." };
  }
  const cause = body?.error?.root_cause?.[0] ?? body?.error;
  return { error: cause?.reason ?? `The service responded with status ${response.status}.` };
}
