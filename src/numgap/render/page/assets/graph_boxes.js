// Folds the operators into boxes by module.

import { operatorName } from "./format.js";

// The layout's time grows much faster than the number of boxes in it.
const MOST_CHILDREN = 48;

/** @param {Run} run */
export function foldGraph(run) {
  const root = newBox("", "");
  const modules = new Map([["", root]]);
  /** @param {string} path @returns {Box} */
  const boxOf = (path) => {
    let box = modules.get(path);
    if (!box) {
      const dot = path.lastIndexOf(".");
      box = newBox(path.slice(dot + 1), path);
      modules.set(path, box);
      boxOf(path.slice(0, Math.max(dot, 0))).children.push(box);
    }
    return box;
  };
  run.nodes.forEach((node, operator) => {
    boxOf(node.module).children.push({ ...newBox(operatorName(node.op), undefined), operator });
  });
  root.children = root.children.map(tidied);
  /** @type {Box[]} */
  const leaves = [];
  adopt(root, leaves);
  run.nodes.forEach((node, operator) => {
    for (const input of node.inputs) connect(leaves[input], leaves[operator]);
  });
  root.isOpen = true;
  return { root, leaves };
}

/** From the root down to the box. @param {Box} box @returns {Box[]} */
export function lineage(box) {
  return box.parent ? [...lineage(box.parent), box] : [box];
}

/** @param {Box} box @returns {Box[]} */
export function everyBox(box) {
  return [box, ...box.children.flatMap(everyBox)];
}

/** @param {Box} box @param {boolean} isOpen */
export function setOpen(box, isOpen) {
  if (!box.children.length || box.isOpen === isOpen) return;
  box.isOpen = isOpen;
  for (const outer of lineage(box)) outer.layout = undefined;
}

/** @param {string} label @param {string | undefined} module @returns {Box} */
function newBox(label, module) {
  const unset = { operator: undefined, parent: undefined, layout: undefined };
  return { label, module, operators: [], children: [], edges: new Map(), isOpen: false, ...unset };
}

/** A module with one thing in it becomes that thing. @param {Box} box @returns {Box} */
function tidied(box) {
  box.children = box.children.map(tidied);
  if (box.children.length !== 1) return box;
  const [only] = box.children;
  if (only.module === undefined) return { ...only, label: box.label, module: box.module };
  return { ...only, label: `${box.label}.${only.label}` };
}

/** @param {Box} box @param {Box[]} leaves */
function adopt(box, leaves) {
  while (box.children.length > MOST_CHILDREN) box.children = inRuns(box.children);
  for (const child of box.children) {
    child.parent = box;
    adopt(child, leaves);
  }
  if (box.operator !== undefined) leaves[box.operator] = box;
  box.operators =
    box.operator === undefined ? box.children.flatMap((c) => c.operators) : [box.operator];
}

/** @param {Box[]} boxes */
function inRuns(boxes) {
  const size = Math.min(Math.ceil(Math.sqrt(boxes.length)), MOST_CHILDREN);
  return Array.from({ length: Math.ceil(boxes.length / size) }, (_, index) => {
    const children = boxes.slice(index * size, (index + 1) * size);
    const [first, last] = [children[0], children[children.length - 1]];
    const label = `${first.label.split(" … ")[0]} … ${last.label.split(" … ").at(-1)}`;
    return children.length > 1 ? { ...newBox(label, undefined), children } : first;
  });
}

/** An edge is drawn in the innermost box that holds both of its ends. @param {Box} from @param {Box} to */
function connect(from, to) {
  const [source, sink] = [lineage(from), lineage(to)];
  const depth = source.findIndex((box, index) => box !== sink[index]);
  if (depth < 1) return;
  const { edges } = source[depth - 1];
  edges.set(source[depth], (edges.get(source[depth]) ?? new Set()).add(sink[depth]));
}
