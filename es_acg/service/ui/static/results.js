/** @file The main content of the page: an error, the index overview, no hits, or the two result grids. */

import { renderCard, renderThumbnail } from "./cards.js";
import { renderChips, renderGraphSection } from "./concepts.js";
import { createElement, formatCount, formatInteger, renderIcon } from "./dom.js";
import { buildResultsUrl, buildSearchUrl, buildUrl, getState } from "./state.js";

const MAX_LISTED_LICENSES = 3;

/**
 * Renders a response of the `results` endpoint.
 * @param {Object} results The response, or `{error}`.
 * @param {function(): void} onRetry The listener of the "Try again" button.
 * @returns {{status: string, content: *}} The text of the status line, and the children of the content element.
 */
export function renderResults(results, onRetry) {
  if (results.error) return renderError(results.error, onRetry);
  if (results.samples) return renderOverview(results);
  return results.after.length ? renderComparison(results) : renderEmptyPage(results);
}

/** Returns the footer's text, which lists the distinct licenses of the hits in `before`, `after` and `samples`. */
export function formatLicenses({ before = [], after = [], samples = [] }) {
  const hitLicenses = [...before, ...after, ...samples].map((hit) => hit.license);
  const licenses = [...new Set(hitLicenses.filter(Boolean))];
  if (!licenses.length) return "";
  const suffix = licenses.length > MAX_LISTED_LICENSES ? "; and others" : "";
  return `Images: ${licenses.slice(0, MAX_LISTED_LICENSES).join("; ")}${suffix}`;
}

function formatTotal({ value, relation }, noun) {
  const count = formatCount(value, noun);
  return relation === "eq" ? count : `Over ${count}`;
}

function renderMessage(title, ...children) {
  return createElement("div", { class: "message" }, createElement("h2", { dir: "auto" }, title), ...children);
}

function renderParagraph(...children) {
  return createElement("p", {}, ...children);
}

function renderCommand(name) {
  return createElement("code", {}, `es-acg ${name}`);
}

function renderLinkButton(url, label) {
  return createElement("a", { class: "button", href: url }, label);
}

function renderError(error, onRetry) {
  const defaultsUrl = buildResultsUrl({ concept: "", like: "", ranker: "", distance: "", window: "" });
  const actions = createElement(
    "p",
    { class: "actions" },
    createElement("button", { class: "button primary", click: onRetry }, "Try again"),
    defaultsUrl !== buildUrl() && renderLinkButton(defaultsUrl, "Use the default settings"),
  );
  const cause = createElement("p", { role: "alert" }, error);
  return { status: "", content: renderMessage("The search failed", cause, actions) };
}

function renderOverview({ total, index: indexName, samples, thumbnails, can_search_by_meaning: canSearchByMeaning }) {
  if (!total.value) {
    const remedy = renderParagraph("Add some with ", renderCommand("index"), " or ", renderCommand("crawl"), ".");
    return { status: "", content: renderMessage(`No images to show in ${indexName}`, remedy) };
  }
  const items = samples.filter((sample) => sample.suggested_query).map((sample) => renderSample(sample, thumbnails));
  let hint = ["These images have no text. Run ", renderCommand("annotate"), " so that words can find them."];
  if (items.length) {
    hint = ["Search by a word or two, and compare the text order with the re-ranked one. Or start from one of these."];
  } else if (canSearchByMeaning) {
    hint = ["These images have no text. Describe what an image shows to find it by meaning."];
  }
  const message = renderMessage(`${formatTotal(total, "image")} in ${indexName}`, renderParagraph(hint));
  return { status: "", content: [message, createElement("ul", { class: "samples" }, items)] };
}

function renderSample({ id: documentId, suggested_query: query }, thumbnails) {
  const label = createElement("span", { class: "label" }, query);
  const link = createElement("a", { href: buildSearchUrl(query) }, renderThumbnail(thumbnails.get(documentId)), label);
  return createElement("li", {}, link);
}

function renderEmptyPage({ total, retrieval, retrieval_reason: retrievalReason }) {
  const status = formatTotal(total, "hit");
  if (total.value) {
    const firstPageLink = renderLinkButton(buildResultsUrl(), "First page");
    return { status, content: renderMessage("The hits end before this page", renderParagraph(firstPageLink)) };
  }
  const annotateHint = [" Images without text can be found after ", renderCommand("annotate"), "."];
  const hint = renderParagraph("Try fewer or plainer words.", retrieval === "text" && annotateHint);
  const fallback = retrievalReason && renderParagraph(`Only the text was searched: ${retrievalReason}`);
  return { status, content: renderMessage(`No hits for “${getState().q}”`, hint, fallback) };
}

function renderComparison(results) {
  const beforeColumn = renderTextColumn(results);
  let afterColumn;
  let orderSummary;
  if (results.status === "skipped") {
    afterColumn = renderSkippedColumn(results.reason);
    orderSummary = "in text order";
  } else {
    afterColumn = renderGridColumn(results, "after", "Re-ranked", renderOrderDescription(results));
    const exceedsWindow = results.text_total.value > results.window;
    const vectorOnlyCount = results.vector_only_count;
    const reranked = `the first ${formatInteger(results.window)}${vectorOnlyCount ? " text hits" : ""} re-ranked`;
    orderSummary = exceedsWindow ? reranked : "all re-ranked";
    if (vectorOnlyCount) orderSummary = `${formatInteger(vectorOnlyCount)} found by meaning, ${orderSummary}`;
  }
  const columns = createElement("div", { class: "columns" }, beforeColumn, afterColumn);
  const hits = createElement("div", { class: "hits" }, columns, renderPagination(results));
  const hasConcepts = results.concepts.length > 0;
  const content = [
    hasConcepts && renderChips(results),
    createElement("div", { class: "results" }, hits, hasConcepts && renderGraphSection(results)),
  ];
  return { status: `${formatTotal(results.total, "hit")}, ${orderSummary}`, content };
}

function renderColumn(columnId, title, subtitle, body) {
  const heading = createElement("h2", { id: `${columnId}-title` }, title);
  const header = createElement("header", {}, heading, subtitle);
  return createElement("section", { id: columnId, "aria-labelledby": heading.id }, header, body);
}

function renderGridColumn(results, columnId, title, subtitle) {
  const cards = results[columnId].map((hit) => renderCard(hit, columnId, results.thumbnails));
  return renderColumn(columnId, title, subtitle, createElement("ol", { class: "grid" }, cards));
}

/** Renders the grid of text hits. They may end before the re-ranked grid does, which also has vector-only hits. */
function renderTextColumn(results) {
  const subtitle = renderParagraph("As the engine ranks them");
  if (results.before.length) return renderGridColumn(results, "before", "Text order", subtitle);
  const { text_total: total } = results;
  const text = total.value ? `The text order ends after ${formatTotal(total, "hit")}.` : "No text matches this query.";
  return renderColumn("before", "Text order", subtitle, createElement("p", { class: "notice" }, text));
}

function renderSkippedColumn(reason) {
  const notice = createElement("p", { class: "notice" }, reason[0].toUpperCase() + reason.slice(1));
  return renderColumn("after", "Not re-ranked", null, notice);
}

/** Renders the subtitle of the re-ranked grid. With `concept` or `like`, it is a link that removes them. */
function renderOrderDescription({ thumbnails, is_past_window: isPastWindow }) {
  const { concept, like, ranker } = getState();
  if (isPastWindow) {
    return renderParagraph("Past the window, the text order stands");
  }
  if (!concept && !like) {
    return renderParagraph(ranker === "text" ? "The same order" : "By what the images show");
  }
  return createElement(
    "a",
    { class: "refinement", href: buildResultsUrl({ concept: "", like: "" }), title: "Back to the whole query" },
    thumbnails.has(like) && createElement("img", { src: thumbnails.get(like), alt: "" }),
    createElement("span", {}, like ? "Most like this" : `Narrowed to ${concept}`),
    renderIcon("close"),
  );
}

function renderPagination({ page, last_page: lastPage }) {
  if (lastPage <= 1) return null;
  const renderPageLink = (targetPage, focusKey, ...children) => {
    if (targetPage < 1 || targetPage > lastPage) return createElement("span", {});
    const url = buildResultsUrl({ page: targetPage });
    return createElement("a", { class: "button", href: url, "data-key": focusKey }, ...children);
  };
  return createElement(
    "nav",
    { class: "pagination", "aria-label": "Pages" },
    renderPageLink(page - 1, "previous page", renderIcon("left"), "Previous"),
    createElement("span", {}, `Page ${page} of ${lastPage}`),
    renderPageLink(page + 1, "next page", "Next", renderIcon("right")),
  );
}
