/** @file DOM and formatting utilities. No element is parsed from a string, so document text cannot inject markup. */

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const ICON_PATHS = { close: "M4 4l8 8M12 4l-8 8", left: "M10 3 5 8l5 5", right: "M6 3l5 5-5 5" };

/** Returns the element whose `id` attribute is `elementId`. */
export function getElement(elementId) {
  return document.getElementById(elementId);
}

/**
 * Creates an HTML element. An attribute or a child that is null, undefined or false is omitted.
 * @param {string} tagName The element's name.
 * @param {Object} attributes Values by name. A function is added as the listener of the event with that name.
 * @param {...*} children Nodes, text, or arrays of them.
 */
export function createElement(tagName, attributes, ...children) {
  return populateElement(document.createElement(tagName), attributes, children);
}

/** Creates an SVG element. `tagName`, `attributes` and `children` are as for {@link createElement}. */
export function createSvgElement(tagName, attributes, ...children) {
  return populateElement(document.createElementNS(SVG_NAMESPACE, tagName), attributes, children);
}

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") {
      element.addEventListener(name, value);
    } else if (isPresent(value)) {
      element.setAttribute(name, value);
    }
  }
  element.append(...children.flat().filter(isPresent));
  return element;
}

function isPresent(value) {
  return value !== null && value !== undefined && value !== false;
}

/** Replaces the content of `element` with `children`. Focus moves to the new element with the same `data-key`. */
export function replaceContent(element, ...children) {
  const focusKey = element.contains(document.activeElement) && document.activeElement.dataset.key;
  element.replaceChildren(...children.flat().filter(isPresent));
  if (focusKey) focusByKey(focusKey, element);
}

/** Focuses the element in `container` whose `data-key` is `focusKey`, if there is one. */
export function focusByKey(focusKey, container = document) {
  container.querySelector(`[data-key="${CSS.escape(focusKey)}"]`)?.focus({ preventScroll: true });
}

/**
 * Renders a decorative icon.
 * @param {"close" | "left" | "right"} name The icon's name.
 */
export function renderIcon(name) {
  const path = createSvgElement("path", { d: ICON_PATHS[name] });
  return createSvgElement("svg", { class: "icon", viewBox: "0 0 16 16", "aria-hidden": "true" }, path);
}

/** Formats the integer `value` with thousands separators. */
export function formatInteger(value) {
  return String(value).replace(/\B(?=(\d{3})+$)/g, ",");
}

/** Formats `count` with the singular or plural of `noun`, as in "1,200 hits". */
export function formatCount(count, noun) {
  const suffix = count === 1 ? "" : "s";
  return `${formatInteger(count)} ${noun}${suffix}`;
}
