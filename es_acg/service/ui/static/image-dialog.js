/** @file The dialog that shows one hit: its thumbnail, score explanation, text, tags and source. */

import { createFetcher } from "./api.js";
import { describeRankChange, renderThumbnail } from "./cards.js";
import { createElement, focusByKey, getElement, renderIcon, replaceContent } from "./dom.js";
import { renderMarkButtons } from "./marks.js";
import { buildQueryString, buildResultsUrl, buildSearchUrl, buildUrl, getState, navigateTo } from "./state.js";

const SCORE_FORMAT = { signDisplay: "exceptZero", minimumFractionDigits: 2, maximumFractionDigits: 2 };

const dialog = getElement("image-dialog");
const fetchDetails = createFetcher("image");

/** The grid from which the dialog was opened. The previous and next buttons follow its order. */
let activeColumnId = "after";

document.addEventListener("click", (event) => {
  activeColumnId = event.target.closest(".columns > *")?.id ?? activeColumnId;
});

dialog.addEventListener("cancel", (event) => {
  event.preventDefault();
  closeDialog();
});

function closeDialog() {
  navigateTo(buildUrl({ open: "" }));
}

/**
 * Opens or closes the dialog to match the `open` parameter of the URL.
 * @param {Object} [results] The current results, which supply a label and a thumbnail while the details load. They
 *   may be omitted if `open` is empty.
 */
export async function syncImageDialog(results) {
  const documentId = getState().open;
  if (!documentId) {
    if (dialog.open) {
      dialog.close();
      focusByKey(`${activeColumnId} ${dialog.dataset.id}`);
    }
    return;
  }
  const containsHit = (columnId) => results[columnId]?.some((hit) => hit.id === documentId);
  activeColumnId = [activeColumnId, "after", "before"].find(containsHit) ?? activeColumnId;
  const hits = results[activeColumnId] ?? [];
  const hitIndex = hits.findIndex((hit) => hit.id === documentId);
  const cardLabel = hits[hitIndex]?.label;
  const adjacentHits = hitIndex < 0 ? [] : [hits[hitIndex - 1], hits[hitIndex + 1]];
  const showContent = (label, body) => replaceContent(dialog, renderTitleBar(label ?? "Image", adjacentHits), body);

  dialog.dataset.id = documentId;
  const initialPreview = renderPreview(documentId, results.thumbnails?.get(documentId), cardLabel, false);
  showContent(cardLabel, renderBody(initialPreview, createElement("p", { class: "muted loading" }, "Loading…")));
  if (!dialog.open) {
    dialog.showModal();
    focusByKey("close", dialog);
  }

  const details = await fetchDetails(buildQueryString());
  if (getState().open !== documentId) return;
  if (details.error) {
    showContent(cardLabel, createElement("p", { class: "dialog-body", role: "alert" }, details.error));
    return;
  }
  const preview = renderPreview(documentId, details.thumbnails.get(documentId), details.label, details.is_rescored);
  showContent(details.label, renderBody(preview, renderMetadata(details)));
}

function renderBody(preview, metadata) {
  const metadataColumn = createElement("div", { class: "metadata" }, metadata);
  return createElement("div", { class: "dialog-body image-details" }, preview, metadataColumn);
}

function renderTitleBar(label, [previousHit, nextHit]) {
  const closeAttributes = { class: "button round", "aria-label": "Close", "data-key": "close", click: closeDialog };
  return createElement(
    "div",
    { class: "title-bar" },
    createElement("h2", { id: "image-title", dir: "auto" }, label),
    renderNavigationButton(previousHit, "Previous image", "left"),
    renderNavigationButton(nextHit, "Next image", "right"),
    createElement("button", closeAttributes, renderIcon("close")),
  );
}

/** Renders a button that opens `hit`. It is disabled if `hit` is undefined. */
function renderNavigationButton(hit, label, direction) {
  const openHit = () => {
    if (hit) navigateTo(buildUrl({ open: hit.id }), { replace: true });
  };
  const attributes = {
    class: "button round",
    "aria-label": label,
    "aria-disabled": !hit && "true",
    "data-key": direction,
    click: openHit,
  };
  return createElement("button", attributes, renderIcon(direction));
}

function renderPreview(documentId, thumbnailUrl, label, isRescored) {
  const likeUrl = buildResultsUrl({ like: documentId, concept: "" });
  return createElement(
    "div",
    { class: "preview" },
    renderThumbnail(thumbnailUrl, label),
    renderMarkButtons(documentId, { compact: false }),
    isRescored && createElement("a", { class: "button primary", href: likeUrl }, "More like this"),
  );
}

function renderMetadata(details) {
  const textEntries = details.texts.map(({ field, text }) => [field, text]);
  const sourceEntries = Object.entries({ Page: details.page_url, Image: details.image, Licence: details.license })
    .filter(([, value]) => value)
    .map(([name, value]) => [name, renderLinkOrText(value)]);
  return [
    renderSection("Why it ranks here", renderExplanation(details)),
    renderSection("Text", textEntries.length ? renderDescriptionList(textEntries) : renderPlaceholder()),
    renderSection("People’s tags", renderTags(details.tags, "manual")),
    renderSection("Predicted tags", renderTags(details.predicted_tags, "predicted")),
    renderSection("Source", renderDescriptionList([...sourceEntries, ["Id", details.id]])),
  ];
}

function renderSection(heading, content) {
  return createElement("section", {}, createElement("h3", {}, heading), content);
}

function renderPlaceholder() {
  return createElement("p", { class: "muted" }, "None");
}

function renderDescriptionList(entries) {
  const children = entries.flatMap(([name, value]) => [
    createElement("dt", {}, name),
    createElement("dd", { dir: "auto" }, value),
  ]);
  return createElement("dl", {}, children);
}

function renderTags(tags, className) {
  if (!tags.length) return renderPlaceholder();
  const links = tags.map((tag) => createElement("a", { href: buildSearchUrl(tag), dir: "auto" }, tag));
  const items = links.map((link) => createElement("li", {}, link));
  return createElement("ul", { class: `tags ${className}` }, items);
}

/** Returns a link if `text` is an HTTP or HTTPS URL, and otherwise `text`, since other schemes can run scripts. */
function renderLinkOrText(text) {
  if (!/^https?:\/\//i.test(text) || !URL.canParse(text)) return text;
  return createElement("a", { href: text, target: "_blank", rel: "noopener noreferrer" }, text);
}

function renderExplanation(details) {
  const { explanation, rank } = details;
  if (!explanation) {
    return createElement("p", {}, `It was not re-ranked, so it keeps the text order, at rank ${rank}.`);
  }
  const { direction, symbol } = describeRankChange(details);
  const badge = createElement("span", { class: `rank-change ${direction}`, "aria-hidden": "true" }, symbol);
  const scoreParts = explanation.details[0].details;
  const maxMagnitude = Math.max(...scoreParts.map(({ value }) => Math.abs(value)), 1);
  const rows = scoreParts.map((scorePart) => renderScorePart(scorePart, maxMagnitude));
  return [
    createElement("p", {}, badge, " ", explanation.description),
    createElement("ul", { class: "score-parts" }, rows),
  ];
}

/** Renders one term of the score, with a bar that is half of the meter's width at `maxMagnitude`. */
function renderScorePart({ description, value }, maxMagnitude) {
  const bar = createElement("span", { class: value < 0 ? "down" : "up" });
  bar.style.width = `${(50 * Math.abs(value)) / maxMagnitude}%`;
  return createElement(
    "li",
    {},
    createElement("span", {}, description),
    createElement("span", { class: "meter" }, bar),
    createElement("span", {}, value.toLocaleString("en", SCORE_FORMAT)),
  );
}
