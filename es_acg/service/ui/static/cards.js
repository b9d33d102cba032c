/** @file The card that represents one hit in a result grid. */

import { createElement } from "./dom.js";
import { renderMarkButtons } from "./marks.js";
import { buildUrl } from "./state.js";

/** Renders the thumbnail at `dataUrl` with `altText`, or a placeholder if `dataUrl` is undefined. */
export function renderThumbnail(dataUrl, altText = "") {
  if (!dataUrl) {
    return createElement("span", { class: "thumbnail missing" }, createElement("span", {}, "No thumbnail"));
  }
  return createElement("img", { class: "thumbnail", src: dataUrl, alt: altText });
}

/**
 * Describes how re-ranking changed the rank of a hit.
 * @param {{rank: number, text_rank: ?number}} hit The ranks after and before re-ranking. A vector-only hit has no
 *   text rank.
 * @returns {{direction: string, symbol: string, description: string}} A CSS class, a short label and a long label.
 */
export function describeRankChange({ rank, text_rank: textRank }) {
  if (textRank === null) {
    return { direction: "vector-only", symbol: "meaning", description: `Found by meaning, at ${rank}` };
  }
  if (rank === textRank) {
    return { direction: "unchanged", symbol: "=", description: `Stayed at ${rank}` };
  }
  const distance = Math.abs(textRank - rank);
  const details = `${distance}, from ${textRank} to ${rank}`;
  if (rank < textRank) {
    return { direction: "up", symbol: `↑${distance}`, description: `Up ${details}` };
  }
  return { direction: "down", symbol: `↓${distance}`, description: `Down ${details}` };
}

/**
 * Renders a hit as a list item that links to its image dialog.
 * @param {Object} hit An entry of `before` or `after` in the results.
 * @param {"before" | "after"} columnId The grid that contains the card.
 * @param {Map<string, string>} thumbnails Data URLs by document id.
 */
export function renderCard(hit, columnId, thumbnails) {
  const { direction, symbol, description } = describeRankChange(hit);
  const ranks = createElement(
    "span",
    { class: "rank-row" },
    createElement("span", { class: "rank" }, columnId === "before" ? hit.text_rank : hit.rank),
    createElement("span", { class: `rank-change ${direction}`, role: "img", "aria-label": description }, symbol),
  );
  const link = createElement(
    "a",
    { href: buildUrl({ open: hit.id }), "data-key": `${columnId} ${hit.id}`, title: `${description}\n${hit.label}` },
    renderThumbnail(thumbnails.get(hit.id)),
    ranks,
    createElement("span", { class: "label", dir: "auto" }, hit.label),
  );
  const highlightHit = () => highlightCards(hit.id);
  const clearHighlight = () => highlightCards(null);
  const attributes = {
    class: "card",
    "data-id": hit.id,
    pointerenter: highlightHit,
    pointerleave: clearHighlight,
    focusin: highlightHit,
    focusout: clearHighlight,
  };
  return createElement("li", attributes, link, renderMarkButtons(hit.id, { compact: true }));
}

/** Highlights the cards of `documentId` in both grids, and no others. */
function highlightCards(documentId) {
  for (const card of document.querySelectorAll(".card")) {
    card.classList.toggle("highlighted", card.dataset.id === documentId);
  }
}
