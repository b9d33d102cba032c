/**
 * @file Marks, which are the user's relevance judgments. They span queries, so they are stored in `localStorage`.
 *
 * Browsers hold marks from earlier versions, so the key and the format must not change. The key is
 * `es-acg marks INDEX`, and the value is the JSON `[[query, [[documentId, relevance], ...]], ...]`.
 */

import { createElement, getElement, replaceContent } from "./dom.js";
import { buildSearchUrl, getState } from "./state.js";

const marksDialog = getElement("marks-dialog");

/** @type {Map<string, Map<string, 0 | 1>>} Relevance by normalized query text and document id. */
let marksByQuery = new Map();
let currentIndexName = null;

function getStorageKey() {
  return `es-acg marks ${currentIndexName}`;
}

function getNormalizedQuery() {
  return getState().q.toLowerCase().trim().split(/\s+/).join(" ");
}

function getRelevance(documentId) {
  return marksByQuery.get(getNormalizedQuery())?.get(documentId);
}

/** Loads and displays the stored marks of the index `indexName`. */
export function loadMarks(indexName) {
  currentIndexName = indexName;
  try {
    const entries = JSON.parse(localStorage.getItem(getStorageKey())) ?? [];
    marksByQuery = new Map(entries.map(([query, marks]) => [query, new Map(marks)]));
  } catch {
    // Storage is disabled, so the marks last until the page is unloaded.
  }
  showMarks();
}

function saveMarks() {
  const entries = [...marksByQuery].map(([query, marks]) => [query, [...marks]]);
  try {
    localStorage.setItem(getStorageKey(), JSON.stringify(entries));
  } catch {
    // Storage is disabled, so the marks last until the page is unloaded.
  }
  showMarks();
}

/** Marks `documentId` with `relevance` (1 or 0) for the current query, or removes the mark if it has that value. */
export function toggleMark(documentId, relevance) {
  const query = getNormalizedQuery();
  const marks = marksByQuery.get(query) ?? new Map();
  if (marks.get(documentId) === relevance) {
    marks.delete(documentId);
  } else {
    marks.set(documentId, relevance);
  }
  if (marks.size) {
    marksByQuery.set(query, marks);
  } else {
    marksByQuery.delete(query);
  }
  saveMarks();
}

/**
 * Renders the "Relevant" and "Not relevant" buttons of a hit.
 * @param {string} documentId The id of the hit.
 * @param {{compact: boolean}} options Compact buttons have only icons, and the Y and N keys replace their tab stops.
 */
export function renderMarkButtons(documentId, { compact }) {
  const renderButton = (relevance, className, label) => {
    const attributes = {
      class: `mark ${className} ${compact ? "" : "button"}`,
      "data-mark": relevance,
      "data-id": documentId,
      "aria-pressed": String(getRelevance(documentId) === relevance),
      title: compact && label,
      tabindex: compact && "-1",
      click: () => toggleMark(documentId, relevance),
    };
    return createElement("button", attributes, compact ? null : label);
  };
  const buttons = [renderButton(1, "relevant", "Relevant"), renderButton(0, "not-relevant", "Not relevant")];
  return createElement("div", { class: "mark-buttons" }, buttons);
}

/** Updates the mark buttons, the mark count and the marks dialog. */
function showMarks() {
  for (const button of document.querySelectorAll("[data-mark]")) {
    button.setAttribute("aria-pressed", getRelevance(button.dataset.id) === Number(button.dataset.mark));
  }
  const isEmpty = !marksByQuery.size;
  getElement("mark-count").textContent = [...marksByQuery.values()].reduce((sum, marks) => sum + marks.size, 0);
  getElement("save-qrels").disabled = isEmpty;
  getElement("save-queries").disabled = isEmpty;
  const placeholder = createElement("p", {}, "None yet. Point at an image or open it, and mark it relevant or not.");
  replaceContent(getElement("mark-list"), isEmpty ? placeholder : renderMarksTable());
}

function renderMarksTable() {
  const headings = ["Query", "Relevant", "Not relevant"].map((text) => createElement("th", { scope: "col" }, text));
  const headingRow = createElement("tr", {}, headings, createElement("td", {}));
  const rows = [...marksByQuery].map(([query, marks]) => renderMarksRow(query, marks));
  return createElement("table", {}, headingRow, rows);
}

function renderMarksRow(query, marks) {
  const clearMarks = () => {
    marksByQuery.delete(query);
    saveMarks();
  };
  const relevantCount = [...marks.values()].filter(Boolean).length;
  const link = createElement("a", { href: buildSearchUrl(query), click: () => marksDialog.close() }, query);
  return createElement(
    "tr",
    {},
    createElement("th", { scope: "row" }, link),
    createElement("td", {}, relevantCount),
    createElement("td", {}, marks.size - relevantCount),
    createElement("td", {}, createElement("button", { class: "button", click: clearMarks }, "Clear")),
  );
}

/** Returns an id that depends only on the text of `query`, so that files from several users can be concatenated. */
function buildQueryId(query) {
  return query.replace(/[^\p{L}\p{N}]/gu, (character) => (character === " " ? "_" : `_${character.codePointAt(0)}_`));
}

function downloadRows(fileName, rows, delimiter) {
  const lines = rows.map((row) => `${row.join(delimiter)}\n`);
  const blob = new Blob(lines, { type: "text/plain" });
  createElement("a", { href: URL.createObjectURL(blob), download: fileName }).click();
}

function downloadQrels() {
  const rows = [];
  let delimiter = " ";
  for (const [query, marks] of marksByQuery) {
    for (const [documentId, relevance] of marks) {
      rows.push([buildQueryId(query), 0, documentId, relevance]);
      if (documentId.includes(" ")) delimiter = "\t";
    }
  }
  downloadRows("qrels.txt", rows, delimiter);
}

function downloadQueries() {
  const rows = [...marksByQuery.keys()].map((query) => [buildQueryId(query), query]);
  downloadRows("queries.tsv", rows, "\t");
}

getElement("save-qrels").addEventListener("click", downloadQrels);
getElement("save-queries").addEventListener("click", downloadQueries);
getElement("show-marks").addEventListener("click", () => marksDialog.showModal());
// Another tab has changed the marks.
addEventListener("storage", () => loadMarks(currentIndexName));
showMarks();
