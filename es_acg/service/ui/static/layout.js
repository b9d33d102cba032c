/** @file A deterministic force-directed graph layout, in which no two nodes overlap. */

const ITERATION_COUNT = 120;
/** The fraction of the iterations after which the temperature is 0, and only collisions move nodes. */
const COOLING_FRACTION = 0.85;
const GOLDEN_ANGLE_RADIANS = 2.4;

/**
 * Positions the nodes of a forest, with adjacent nodes near each other.
 * @param {{width: number, height: number}[]} boxes The bounding box of each node, including its label.
 * @param {{source: number, target: number}[]} edges Indices into `boxes`. The edges must form no cycle.
 * @param {{width: number, height: number}} viewport The area to fill. Nodes that do not fit extend below it.
 * @returns {Object[]} A copy of each box, with its center as `x` and `y`.
 */
export function computeLayout(boxes, edges, viewport) {
  const nodes = computeRadialLayout(boxes.length, edges).map(([x, y], index) => ({
    ...boxes[index],
    x: (viewport.width * (1 + x)) / 2,
    y: (viewport.height * (1 + y)) / 2,
  }));
  const spacing = Math.sqrt((viewport.width * viewport.height) / nodes.length);
  for (let iteration = 0; iteration < ITERATION_COUNT; iteration++) {
    const temperature = Math.max(0, 1 - iteration / (COOLING_FRACTION * ITERATION_COUNT));
    for (const { source, target } of edges) {
      applySpring(nodes[source], nodes[target], 0.8 * spacing, 0.3 * temperature);
    }
    for (let first = 0; first < nodes.length; first++) {
      for (let second = 0; second < first; second++) {
        applyRepulsion(nodes[first], nodes[second], 2 * spacing, 0.052 * temperature);
        if (temperature < 0.5) resolveCollision(nodes[first], nodes[second]);
      }
    }
    for (const node of nodes) {
      node.x += 0.015 * temperature * (viewport.width / 2 - node.x);
      node.y += 0.006 * temperature * (viewport.height / 2 - node.y);
      node.x = Math.min(Math.max(node.x, node.width / 2), viewport.width - node.width / 2);
      node.y = Math.min(Math.max(node.y, node.height / 2), viewport.height - node.height / 2);
    }
  }
  nodes.forEach((node, index) => moveToFreePosition(node, nodes.slice(0, index), viewport.width));
  return nodes;
}

/** Returns initial `[x, y]` positions in the unit circle. Each subtree has its own sector, so no edges cross. */
function computeRadialLayout(nodeCount, edges) {
  const visited = new Set();
  const buildTree = (index) => {
    visited.add(index);
    const children = edges
      .filter((edge) => edge.source === index || edge.target === index)
      .map((edge) => (edge.source === index ? edge.target : edge.source))
      .filter((neighborIndex) => !visited.has(neighborIndex))
      .map(buildTree);
    return { index, children, size: 1 + sumSizes(children) };
  };
  const rootIndices = [];
  for (let index = 0; index < nodeCount; index++) {
    if (visited.has(index)) continue;
    const tree = buildTree(index);
    rootIndices.push(findCentroid(tree, tree.size));
  }
  visited.clear();

  const positions = [];
  const assignSectors = (trees, startAngle, endAngle, depth) => {
    const anglePerNode = (endAngle - startAngle) / sumSizes(trees);
    const radius = depth / (depth + 1.5);
    let sectorStart = startAngle;
    for (const { index, size, children } of trees) {
      const sectorAngle = size * anglePerNode;
      const angle = sectorStart + sectorAngle / 2;
      positions[index] = [radius * Math.cos(angle), radius * Math.sin(angle)];
      assignSectors(children, sectorStart, sectorStart + sectorAngle, depth + 1);
      sectorStart += sectorAngle;
    }
  };
  assignSectors(rootIndices.map(buildTree), 0, 2 * Math.PI, rootIndices.length > 1 ? 1 : 0);
  return positions;
}

function sumSizes(trees) {
  return trees.reduce((sum, tree) => sum + tree.size, 0);
}

/** Returns the index of the node of `tree` none of whose subtrees has more than half of `totalSize` nodes. */
function findCentroid(tree, totalSize) {
  const heavyChild = tree.children.find((child) => 2 * child.size > totalSize);
  return heavyChild ? findCentroid(heavyChild, totalSize) : tree.index;
}

/** Moves `node` along a spiral until it overlaps none of `fixedNodes`. It terminates, as the height is unbounded. */
function moveToFreePosition(node, fixedNodes, viewportWidth) {
  const { x: startX, y: startY } = node;
  const isInBounds = () =>
    node.x >= node.width / 2 && node.x <= viewportWidth - node.width / 2 && node.y >= node.height / 2;
  const hasCollision = () => fixedNodes.some((fixedNode) => Math.min(...computeOverlap(node, fixedNode)) > 1);
  for (let step = 1; !isInBounds() || hasCollision(); step++) {
    node.x = startX + 2 * Math.sqrt(step) * Math.cos(step * GOLDEN_ANGLE_RADIANS);
    node.y = startY + 2 * Math.sqrt(step) * Math.sin(step * GOLDEN_ANGLE_RADIANS);
  }
}

/** Returns the overlap of two boxes on the x and y axes. A negative value is a gap. */
function computeOverlap(first, second) {
  const overlapX = (first.width + second.width) / 2 - Math.abs(second.x - first.x);
  const overlapY = (first.height + second.height) / 2 - Math.abs(second.y - first.y);
  return [overlapX, overlapY];
}

/** Moves two nodes toward a distance of `restLength`, by the fraction `stiffness` of the difference. */
function applySpring(first, second, restLength, stiffness) {
  const deltaX = second.x - first.x;
  const deltaY = second.y - first.y;
  const distance = Math.hypot(deltaX, deltaY) || 1;
  const scale = (stiffness * (distance - restLength)) / distance / 2;
  displacePair(first, second, deltaX * scale, deltaY * scale);
}

/** Moves two nodes apart if their distance is less than `range`. */
function applyRepulsion(first, second, range, stiffness) {
  const squaredDistance = (second.x - first.x) ** 2 + (second.y - first.y) ** 2;
  if (squaredDistance < range ** 2) applySpring(first, second, range, stiffness);
}

/** Separates two boxes along the axis of least overlap. A unit step on the other axis lets a box leave a full row. */
function resolveCollision(first, second) {
  const [overlapX, overlapY] = computeOverlap(first, second);
  if (overlapX <= 0 || overlapY <= 0) return;
  const isHorizontal = overlapX < overlapY;
  const stepX = isHorizontal ? overlapX / 2 : 1;
  const stepY = isHorizontal ? 1 : overlapY / 2;
  displacePair(first, second, second.x < first.x ? stepX : -stepX, second.y < first.y ? stepY : -stepY);
}

/** Moves `first` by an offset, and `second` by the opposite offset. */
function displacePair(first, second, offsetX, offsetY) {
  first.x += offsetX;
  first.y += offsetY;
  second.x -= offsetX;
  second.y -= offsetY;
}
