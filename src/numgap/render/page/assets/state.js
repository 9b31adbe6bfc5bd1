// All that the reader chooses lives in the URL's fragment, so that a link, a reload and Back
// lead to the same place.

import { breakable, html } from "./dom.js";

/** @type {StateKey[]} */
const SELECTING = ["site", "node", "line", "module"];
export const NO_SELECTION = Object.fromEntries(SELECTING.map((key) => [key, undefined]));

/** @type {State} */
export let state = {};
let onChange = () => {};

/** @param {() => void} listener */
export function followState(listener) {
  onChange = listener;
  const read = () => {
    state = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
    onChange();
  };
  addEventListener("hashchange", read);
  read();
}

/** @param {State} changes */
export function navigate(changes) {
  const next = changed(changes);
  const isStep = next.view !== state.view || next.run !== state.run;
  state = next;
  try {
    history[isStep ? "pushState" : "replaceState"](null, "", fragment(state));
  } catch {
    // A notebook's frame has no URL of its own.
  }
  onChange();
}

/**
 * @param {State | (() => State)} changes A function, if they depend on the state.
 * @param {import("./dom.js").Attributes} attributes
 * @param {(import("./dom.js").Child | import("./dom.js").Child[])[]} children
 */
export function link(changes, attributes, ...children) {
  const current = () => (typeof changes === "function" ? changes() : changes);
  /** The state moves on, so `href` is set just before it is copied or opened. @returns {void} */
  const aim = () => anchor.setAttribute("href", fragment(changed(current())));
  /** @param {MouseEvent} event */
  const onclick = (event) => {
    aim();
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    event.stopPropagation();
    navigate(current());
  };
  const events = { onclick, onpointerenter: aim, onpointerdown: aim, onfocus: aim };
  const anchor = html("a", { ...attributes, href: "#", ...events }, ...children);
  return anchor;
}

/**
 * A site or an operator is selected, at one of its lines. Layers share lines, so a line picks its
 * own leading site only when nothing else is named.
 * @param {Run} run @returns {Picked}
 */
export function picked(run) {
  /** @param {number} index */
  const found = (index) => (index < 0 ? undefined : index);
  let node = found(run.nodes.findIndex(({ name }) => name === state.node));
  let line = state.line
    ? found(run.lines.findIndex((_, i) => lineKey(run, i) === state.line))
    : undefined;
  let site = run.sites.find(({ name }) => name === state.site);
  if (node !== undefined) site = run.sitesByNode.get(node)?.[0];
  else if (!site && line !== undefined) {
    site = run.sitesByLine.get(line)?.[0];
    node = site ? site.node : found(run.nodes.findIndex(({ stack }) => stack[0] === line));
  }
  node ??= site?.node;
  const operator = node === undefined ? undefined : run.nodes[node];
  const stack = [
    ...new Set([...(site?.lines.slice(0, 1) ?? []), ...(operator?.stack ?? site?.lines ?? [])]),
  ];
  line ??= stack[0];
  const subject = site ? { site: site.name } : { node: operator?.name };
  return {
    site,
    node,
    line,
    stack,
    subject,
    module: state.module ?? site?.module ?? operator?.module,
  };
}

/** Such as `model.py:12`. @param {Run} run @param {number} line */
export function lineKey(run, line) {
  const [file, number] = run.lines[line];
  const { name } = run.files[file];
  const isFirst = run.files.findIndex((other) => other.name === name) === file;
  return `${name}${isFirst ? "" : ` (${file + 1})`}:${number}`;
}

/** @param {Run} run @param {number} line @param {State} [others] Such as the site that it is of. */
export function lineLink(run, line, others = {}) {
  const [key, title] = [lineKey(run, line), run.files[run.lines[line][0]].path];
  return link(
    { ...others, view: "source", line: key },
    { class: "place", title },
    breakable(key, 12),
  );
}

/** @param {State} changes @returns {State} */
function changed(changes) {
  const selects = SELECTING.some((key) => key in changes);
  return { ...state, ...(selects ? NO_SELECTION : {}), ...changes };
}

/** @param {State} chosen */
function fragment(chosen) {
  const parameters = new URLSearchParams();
  for (const [key, value] of Object.entries(chosen)) {
    if (value !== undefined) parameters.set(key, value);
  }
  return `#${parameters}`.replaceAll("%3A", ":");
}
