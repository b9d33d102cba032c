/** @file The entry point, which renders the page whenever its state changes. */

import { createFetcher } from "./api.js";
import { getElement, replaceContent } from "./dom.js";
import { syncImageDialog } from "./image-dialog.js";
import "./keyboard.js";
import { loadMarks } from "./marks.js";
import { formatLicenses, renderResults } from "./results.js";
import { buildQueryString, buildResultsUrl, buildSearchUrl, getState, navigateTo } from "./state.js";

const fetchResults = createFetcher("results");
const searchForm = getElement("search");
const contentElement = getElement("content");

/** The `queryString` of the search that is displayed or pending, and its `results` once they have arrived. */
let currentSearch = {};

async function updatePage() {
  const queryString = buildQueryString({ open: "" });
  if (queryString !== currentSearch.queryString) {
    currentSearch = { queryString };
    updateForm();
    if (!getState().open) syncImageDialog();
    getElement("status").textContent = getState().q ? "Searching…" : "Loading…";
    contentElement.setAttribute("aria-busy", "true");
    // The unmodified query string matches the request that index.html preloads.
    const results = await fetchResults(location.search.slice(1));
    currentSearch = { queryString, results };
    showResults(results);
  }
  if (currentSearch.results) syncImageDialog(currentSearch.results);
}

function retrySearch() {
  currentSearch = {};
  updatePage();
}

function updateForm() {
  const state = getState();
  for (const name of ["q", "ranker", "distance"]) {
    searchForm.elements[name].value = state[name];
  }
  getElement("home").href = buildSearchUrl("");
  document.title = state.q ? `${state.q} · es-acg` : "es-acg";
  if (!state.q) searchForm.elements.q.focus();
}

function showResults(results) {
  const { status, content } = renderResults(results, retrySearch);
  const chipsScrollLeft = contentElement.querySelector(".chips")?.scrollLeft;
  if (contentElement.firstChild) scrollTo(0, 0);
  replaceContent(contentElement, content);
  contentElement.removeAttribute("aria-busy");
  getElement("status").textContent = status;
  getElement("licenses").textContent = formatLicenses(results);
  if (!results.error) loadMarks(results.index);
  if (chipsScrollLeft && getState().concept) {
    contentElement.querySelector(".chips")?.scrollTo(chipsScrollLeft, 0);
  }
}

searchForm.addEventListener("submit", (event) => {
  event.preventDefault();
  currentSearch = {};
  navigateTo(buildSearchUrl(searchForm.elements.q.value.trim()));
});

for (const select of searchForm.querySelectorAll("select")) {
  select.addEventListener("change", () => navigateTo(buildResultsUrl({ [select.name]: select.value })));
}

// A click on the backdrop has the dialog itself as its target.
for (const dialog of document.querySelectorAll("dialog")) {
  dialog.addEventListener("click", (event) => {
    if (event.target === dialog) dialog.querySelector("[aria-label=Close]").click();
  });
}

addEventListener("statechange", updatePage);
updatePage();
