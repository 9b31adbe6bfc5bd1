// Draws the texts and tables that the terminal prints.

import { breakable, html } from "./dom.js";
import { lineLink } from "./state.js";
import { sortableTable } from "./table.js";

/** @typedef {Run | ((line: number) => HTMLElement)} LineOwner A run, or what makes the links. */

/** @param {LineOwner} run @param {Block[]} blocks */
export function drawBlocks(run, blocks) {
  return blocks.map((block) => {
    if (block.kind === "text") return html("p", { class: "printed" }, drawSpans(run, block.spans));
    if (block.kind === "facts") {
      return factList(
        block.rows.map(({ cells }) => [plainText(cells[0]), drawSpans(run, cells[1])]),
      );
    }
    /** @typedef {TableBlock["rows"][number]} PrintedRow */
    const columns = block.columns.map((column, index) => ({
      ...column,
      isProse:
        index > 1 &&
        index === block.columns.length - 1 &&
        block.rows.some((row) => /( \S+){4}/.test(plainText(row.cells[index]))),
      cell: (/** @type {PrintedRow} */ row) => drawSpans(run, row.cells[index]),
      key: (/** @type {PrintedRow} */ row) => {
        const text = plainText(row.cells[index]);
        return column.isNumber ? amountIn(text) : text;
      },
    }));
    return sortableTable(columns, block.rows, (row) => ({ class: row.tones })).element;
  });
}

/** @param {LineOwner} run @param {Span[]} spans */
export function drawSpans(run, spans) {
  return spans.map((span) => {
    const [text, tones, line] = typeof span === "string" ? [span, undefined, null] : span;
    if (line === null) return html("span", { class: tones }, breakable(text));
    return typeof run === "function" ? run(line) : lineLink(run, line);
  });
}

/** @param {[string, import("./dom.js").Child | import("./dom.js").Child[]][]} facts */
export function factList(facts) {
  const known = facts.filter(([, value]) => value);
  const entries = known.flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]);
  return html("dl", { class: "facts" }, entries);
}

/** @param {Span[]} spans */
export function plainText(spans) {
  return spans.map((span) => (typeof span === "string" ? span : span[0])).join("");
}

/** @param {string} text */
function amountIn(text) {
  if (/^(exact|inf)/.test(text)) return Infinity;
  const amount = Number.parseFloat(text.replaceAll(",", ""));
  return Number.isNaN(amount) ? -Infinity : amount * (text.endsWith(" MB") ? 1000 : 1);
}
