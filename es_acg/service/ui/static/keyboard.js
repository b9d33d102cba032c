/** @file Keyboard shortcuts, in addition to the native behavior of links, buttons and dialogs. */

import { getElement } from "./dom.js";
import { toggleMark } from "./marks.js";

const DIRECTION_BY_KEY = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const DIALOG_BUTTON_BY_KEY = { ArrowLeft: "left", ArrowRight: "right" };
const RELEVANCE_BY_KEY = { y: 1, n: 0 };

const imageDialog = getElement("image-dialog");

// Each `handle...Key` function returns whether the key is a shortcut.
document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || getElement("marks-dialog").open) return;
  const isHandled = imageDialog.open ? handleDialogKey(event.key) : handlePageKey(event.key, event.target);
  if (isHandled) event.preventDefault();
});

function handleMarkKey(key, documentId) {
  const relevance = RELEVANCE_BY_KEY[key.toLowerCase()];
  if (relevance === undefined) return false;
  toggleMark(documentId, relevance);
  return true;
}

function handleDialogKey(key) {
  const buttonKey = DIALOG_BUTTON_BY_KEY[key];
  if (!buttonKey) return handleMarkKey(key, imageDialog.dataset.id);
  imageDialog.querySelector(`[data-key=${buttonKey}]`).click();
  return true;
}

function handlePageKey(key, target) {
  const searchBox = getElement("search").elements.q;
  if (key === "/" && target !== searchBox) {
    searchBox.focus();
    searchBox.select();
    return true;
  }
  if (key === "ArrowDown" && target === searchBox) {
    focusCard(document.querySelector("#after .card") ?? document.querySelector(".card"));
    return true;
  }
  const card = target.closest(".card");
  if (!card) return false;
  if (key in DIRECTION_BY_KEY) {
    focusCard(findAdjacentCard(card, DIRECTION_BY_KEY[key]));
    return true;
  }
  return handleMarkKey(key, card.dataset.id);
}

function focusCard(card) {
  card?.querySelector("a").focus();
}

/** Returns the card in either grid that is nearest to `card` along a unit vector, or undefined. */
function findAdjacentCard(card, [directionX, directionY]) {
  const origin = card.getBoundingClientRect();
  let nearestCard;
  let nearestDistance = Infinity;
  for (const candidate of document.querySelectorAll(".card")) {
    const { x, y } = candidate.getBoundingClientRect();
    const distance = (x - origin.x) * directionX + (y - origin.y) * directionY;
    const lateralOffset = Math.abs((x - origin.x) * directionY + (y - origin.y) * directionX);
    if (distance > 1 && distance < nearestDistance && lateralOffset < origin.width / 2) {
      nearestCard = candidate;
      nearestDistance = distance;
    }
  }
  return nearestCard;
}
