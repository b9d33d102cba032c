/** @file The page state, which is stored entirely in the query string of the URL. */

const PARAMETER_NAMES = ["index", "q", "concept", "like", "ranker", "distance", "window", "page", "open"];
const DEFAULT_VALUES = { ranker: "default", distance: "acg", page: "1" };

let currentState = parseState();

function parseState() {
  const parameters = new URLSearchParams(location.search);
  const entries = PARAMETER_NAMES.map((name) => [name, parameters.get(name) || DEFAULT_VALUES[name] || ""]);
  return Object.fromEntries(entries);
}

function handleUrlChange() {
  currentState = parseState();
  dispatchEvent(new Event("statechange"));
}

/**
 * Returns the current state. The window receives a `statechange` event whenever it changes.
 * @returns {Object<string, string>} The value of each URL parameter, or its default, or an empty string.
 */
export function getState() {
  return currentState;
}

/**
 * Returns the query string of the current state, without empty and default values.
 * @param {Object} [overrides] Values that replace those of the current state.
 */
export function buildQueryString(overrides = {}) {
  const entries = Object.entries({ ...currentState, ...overrides });
  const nonDefaultEntries = entries.filter(([name, value]) => value && String(value) !== DEFAULT_VALUES[name]);
  return String(new URLSearchParams(nonDefaultEntries));
}

/**
 * Returns the relative URL of the current state.
 * @param {Object} [overrides] Values that replace those of the current state.
 */
export function buildUrl(overrides) {
  const queryString = buildQueryString(overrides);
  return queryString ? `?${queryString}` : location.pathname;
}

/**
 * Returns the URL of a result list, with no image open.
 * @param {Object} [overrides] Values that replace those of the current state. `page` defaults to the first.
 */
export function buildResultsUrl(overrides) {
  return buildUrl({ page: "", open: "", ...overrides });
}

/**
 * Returns the URL of a new search, with the current ranker and without `concept` and `like`.
 * @param {string} query The query text.
 */
export function buildSearchUrl(query) {
  return buildResultsUrl({ q: query, concept: "", like: "" });
}

/**
 * Changes the URL and the state without a page load.
 * @param {string} url The new URL.
 * @param {{replace?: boolean}} [options] With `replace`, the current history entry is overwritten.
 */
export function navigateTo(url, { replace = false } = {}) {
  const isCurrentUrl = new URL(url, location).href === location.href;
  if (replace || isCurrentUrl) {
    history.replaceState(null, "", url);
  } else {
    history.pushState(null, "", url);
  }
  handleUrlChange();
}

addEventListener("popstate", handleUrlChange);

// An unmodified click on an internal link navigates without a page load.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href]:not([target], [download])");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  navigateTo(link.getAttribute("href"));
});
