// Every element is made here, and every text goes in as a text node.

/** @typedef {Node | string | false | null | undefined} Child */
/** @typedef {Record<string, string | number | boolean | undefined | ((event: any) => unknown)>} Attributes */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag @param {Attributes} [attributes] @param {(Child | Child[])[]} children
 */
export function html(tag, attributes = {}, ...children) {
  return furnished(document.createElement(tag), attributes, children);
}

/**
 * @template {keyof SVGElementTagNameMap} Tag
 * @param {Tag} tag @param {Attributes} [attributes] @param {(Child | Child[])[]} children
 */
export function svg(tag, attributes = {}, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  return furnished(element, attributes, children);
}

/** @param {Element} element @param {(Child | Child[])[]} children */
export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat()) if (child) element.append(child);
}

/** @param {string} title @param {(Child | Child[])[]} children */
export function card(title, ...children) {
  return html("section", { class: "card" }, title && html("h2", {}, title), ...children);
}

/** @param {(Child | Child[])[]} children */
export function remark(...children) {
  return html("p", { class: "remark" }, ...children);
}

/** Lets a long name wrap between its parts. @param {string} text */
export function breakable(text, shortest = 24) {
  if (text.split(/\s/).every(({ length }) => length < shortest)) return [text];
  return text
    .split(/(?<=\w\.)(?=[a-z_]\w{2})|(?<=[a-z]{3}_)(?=[a-z]{3})|(?<=\w:)(?=[a-z])/i)
    .flatMap((part, index) => (index ? [html("wbr"), part] : [part]));
}

/**
 * @template {Element} E
 * @param {E} element @param {Attributes} attributes @param {(Child | Child[])[]} children
 */
function furnished(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice("on".length), value);
    else if (value !== undefined && value !== false) element.setAttribute(name, String(value));
  }
  fill(element, ...children);
  return element;
}
