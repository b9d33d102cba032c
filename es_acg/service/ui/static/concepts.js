/** @file The anchor concepts, rendered as chips and as a graph. */

import { createElement, createSvgElement, focusByKey, formatCount } from "./dom.js";
import { computeLayout } from "./layout.js";
import { buildResultsUrl, getState } from "./state.js";

// Lengths are in SVG user units.
const GRAPH_WIDTH = 360;
const MIN_GRAPH_HEIGHT = 160;
const LABEL_HEIGHT = 17;
const MAX_LABEL_WIDTH = 116;
const MAX_LABEL_CHARACTERS = 40;
const LABEL_FONT = "500 12px system-ui, sans-serif";
/** The fraction of the graph's area that the bounding boxes of its nodes cover. */
const NODE_DENSITY = 0.42;
/** How many of each node's strongest edges are drawn, in addition to the spanning forest. */
const EDGES_PER_NODE = 3;

/** Returns the attributes of a link that selects the concept `word`, or deselects it if it is selected. */
function buildConceptLinkAttributes(word, focusKeyPrefix) {
  const isSelected = word === getState().concept;
  return {
    href: buildResultsUrl({ concept: isSelected ? "" : word, like: "" }),
    "aria-current": isSelected && "true",
    "data-key": `${focusKeyPrefix} ${word}`,
  };
}

/** Renders a chip for each of `concepts`, with the thumbnail of its example from `thumbnails`. */
export function renderChips({ concepts, thumbnails }) {
  const chips = concepts.map(({ word, label, count, example }) =>
    createElement(
      "a",
      { class: "chip", title: `${label}: ${formatCount(count, "hit")}`, ...buildConceptLinkAttributes(word, "chip") },
      thumbnails.has(example) && createElement("img", { src: thumbnails.get(example), alt: "" }),
      createElement("span", { class: "word", dir: "auto" }, word),
      " ",
      createElement("span", { class: "count" }, count),
    ),
  );
  return createElement("nav", { class: "chips", "aria-label": "Narrow to a concept" }, chips);
}

/** Renders the section for the concept graph of `results`. The graph is added after the grids have been painted. */
export function renderGraphSection(results) {
  const header = createElement("header", {}, createElement("h2", { id: "graph-title" }, "Concept graph"));
  const section = createElement("section", { class: "graph", "aria-labelledby": "graph-title" }, header);
  const legend = "Larger has more hits, and thicker is more related. Point at a concept to see more links.";
  const focusKey = document.activeElement.dataset.key;
  const appendGraph = () => {
    section.append(renderGraph(results), createElement("p", {}, legend));
    if (focusKey) focusByKey(focusKey, section);
  };
  requestAnimationFrame(() => setTimeout(appendGraph));
  return section;
}

/** Renders `concepts` and their `edges` as an SVG element, with node images from `thumbnails`. */
export function renderGraph({ concepts, edges, thumbnails }) {
  const boxes = measureNodes(concepts);
  const selectedEdges = selectEdges(concepts, edges);
  const spanningEdges = selectedEdges.filter((edge) => edge.isSpanning);
  const totalArea = boxes.reduce((sum, box) => sum + box.width * box.height, 0);
  const height = Math.max(MIN_GRAPH_HEIGHT, Math.round(totalArea / GRAPH_WIDTH / NODE_DENSITY));
  const nodes = computeLayout(boxes, spanningEdges, { width: GRAPH_WIDTH, height });

  const edgeElements = selectedEdges.map((edge) => renderEdge(nodes[edge.source], nodes[edge.target], edge));
  const top = Math.min(...nodes.map((node) => node.y - node.height / 2));
  const bottom = Math.max(...nodes.map((node) => node.y + node.height / 2));
  const viewBox = `0 ${top} ${GRAPH_WIDTH} ${bottom - top}`;
  const graph = createSvgElement("svg", { viewBox, role: "group", "aria-label": "Concept graph" }, edgeElements);

  const nodeElements = nodes.map((node, nodeIndex) => {
    const incidentEdges = selectedEdges.filter((edge) => edge.source === nodeIndex || edge.target === nodeIndex);
    const neighborIndices = incidentEdges.map((edge) => (edge.source === nodeIndex ? edge.target : edge.source));
    const setHighlight = (isHighlighted) => {
      graph.classList.toggle("has-highlight", isHighlighted);
      for (const index of [nodeIndex, ...neighborIndices]) {
        nodeElements[index].classList.toggle("highlighted", isHighlighted);
      }
      for (const edge of incidentEdges) {
        edgeElements[selectedEdges.indexOf(edge)].classList.toggle("highlighted", isHighlighted);
      }
    };
    const attributes = {
      class: "node",
      ...buildConceptLinkAttributes(node.word, "node"),
      pointerenter: () => setHighlight(true),
      pointerleave: () => setHighlight(false),
      focus: () => setHighlight(true),
      blur: () => setHighlight(false),
    };
    let tooltip = `${node.word}: ${formatCount(node.count, "hit")}`;
    if (neighborIndices.length) {
      tooltip += `, linked to ${neighborIndices.map((index) => nodes[index].word).join(", ")}`;
    }
    const shapes = renderNodeShapes(node, thumbnails.get(node.example));
    return createSvgElement("a", attributes, createSvgElement("title", {}, tooltip), shapes);
  });
  graph.append(...nodeElements);
  return graph;
}

/**
 * Selects the edges to draw, because the complete graph is unreadable.
 *
 * The edges of the maximum spanning forest (Kruskal's algorithm) have `isSpanning` set, and are always visible. The
 * others are among the strongest of one of their nodes, and are visible while that node is highlighted.
 */
function selectEdges(concepts, edges) {
  const indexByWord = new Map(concepts.map(({ word }, index) => [word, index]));
  const sortedEdges = edges.toSorted((first, second) => second.weight - first.weight);
  const maxWeight = sortedEdges[0]?.weight || 1;
  const degrees = concepts.map(() => 0);
  let componentIds = concepts.map((_, index) => index);
  const selectedEdges = [];
  for (const { from, to, weight } of sortedEdges) {
    const source = indexByWord.get(from);
    const target = indexByWord.get(to);
    const sourceComponent = componentIds[source];
    const targetComponent = componentIds[target];
    const isSpanning = sourceComponent !== targetComponent;
    componentIds = componentIds.map((component) => (component === targetComponent ? sourceComponent : component));
    degrees[source] += 1;
    degrees[target] += 1;
    if (isSpanning || Math.min(degrees[source], degrees[target]) <= EDGES_PER_NODE) {
      selectedEdges.push({ source, target, isSpanning, relativeWeight: weight / maxWeight });
    }
  }
  return selectedEdges;
}

/** Returns each of `concepts` with its circle's `radius`, its truncated `labelText`, and its `width` and `height`. */
function measureNodes(concepts) {
  const context = new OffscreenCanvas(1, 1).getContext("2d");
  context.font = LABEL_FONT;
  const maxCount = Math.max(...concepts.map(({ count }) => count), 1);
  return concepts.map((concept) => {
    const radius = 15 + 10 * Math.sqrt(concept.count / maxCount);
    const labelText = truncateLabel(concept.word, context);
    const width = Math.max(2 * radius, context.measureText(labelText).width) + 10;
    return { ...concept, radius, labelText, width, height: 2 * radius + LABEL_HEIGHT + 8 };
  });
}

function truncateLabel(word, context) {
  const characters = [...word].slice(0, MAX_LABEL_CHARACTERS);
  let labelText = characters.join("");
  while (characters.length && context.measureText(labelText).width > MAX_LABEL_WIDTH) {
    characters.pop();
    labelText = `${characters.join("")}…`;
  }
  return labelText;
}

function getCircleCenter(node) {
  return [node.x, node.y - LABEL_HEIGHT / 2];
}

function renderEdge(sourceNode, targetNode, { isSpanning, relativeWeight }) {
  const [x1, y1] = getCircleCenter(sourceNode);
  const [x2, y2] = getCircleCenter(targetNode);
  const className = isSpanning ? "spanning" : "secondary";
  const strokeWidth = 0.8 + 3.2 * relativeWeight ** 2;
  return createSvgElement("line", { class: className, x1, y1, x2, y2, "stroke-width": strokeWidth });
}

function renderNodeShapes(node, thumbnailUrl) {
  const { radius, labelText } = node;
  const [centerX, centerY] = getCircleCenter(node);
  const bounds = { x: centerX - radius, y: centerY - radius, width: 2 * radius, height: 2 * radius };
  return [
    createSvgElement("circle", { cx: centerX, cy: centerY, r: radius + 1 }),
    thumbnailUrl && createSvgElement("image", { href: thumbnailUrl, preserveAspectRatio: "xMidYMid slice", ...bounds }),
    createSvgElement("text", { x: centerX, y: centerY + radius + LABEL_HEIGHT - 3 }, labelText),
  ];
}
