// Draws the texts and tables that the terminal prints.

import { breakable, html } from "./dom.js";
import { lineLink, link } from "./state.js";
import { sortableTable } from "./table.js";

/** @typedef {TableBlock["rows"][number]} PrintedRow */

/**
 * @param {Run} run @param {Block[]} blocks
 * @param {string} [name] The URL holds the tables' orders under it. Without one, none is sorted.
 * @param {Run[]} [runs] Those that a link may name.
 */
export function drawBlocks(run, blocks, name, runs) {
  const tables = blocks.filter(({ kind }) => kind === "table");
  /** @param {Span[]} spans */
  const drawn = (spans) => drawSpans(run, spans, runs);
  return blocks.map((block) => {
    if (block.kind === "text") return html("p", { class: "printed" }, drawn(block.spans));
    if (block.kind === "facts")
      return factList(block.rows.map(({ cells }) => [plainText(cells[0]), drawn(cells[1])]));
    // With a column for each run, the rows are of different things and have no order.
    const isSortable = name !== undefined && !block.columns.some(({ to }) => to);
    const columns = block.columns.map((column, index) => {
      /** @param {PrintedRow} row */
      const key = (row) => {
        const text = plainText(row.cells[index]);
        return column.isNumber ? amountIn(text, column.isLowFirst) : text;
      };
      return {
        ...column,
        heading: column.to ? drawn([[column.title, "strong", column.to]])[0] : undefined,
        isProse:
          !column.isNumber &&
          block.rows.some((row) => /( \S+){4}/.test(plainText(row.cells[index]))),
        cell: (/** @type {PrintedRow} */ row) =>
          plainText(row.cells[index]) && drawn(row.cells[index]),
        key: isSortable ? key : undefined,
      };
    });
    const own = `${name}-${tables.indexOf(block) + 1}`;
    return sortableTable(own, columns, block.rows, (row) => ({ class: row.tones })).element;
  });
}

/** @param {Run} run @param {Span[]} spans @param {Run[]} [runs] Those that a link may name. */
export function drawSpans(run, spans, runs = []) {
  return spans.map((span) => {
    const [text, tones, to] = typeof span === "string" ? [span, undefined, null] : span;
    if (to === null) return html("span", { class: tones }, breakable(text));
    const selection = { site: to.site, ...(to.run !== undefined && { run: String(to.run) }) };
    if (to.line !== undefined) return lineLink(runs[to.run ?? -1] ?? run, to.line, selection);
    return link({ view: "overview", ...selection }, { class: `cell ${tones}` }, breakable(text));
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

/** What is not finite counts as the worst. @param {string} text @param {boolean} isLowFirst */
function amountIn(text, isLowFirst) {
  if (/^(nan|not finite|-inf)/.test(text)) return isLowFirst ? -Infinity : Infinity;
  if (/^(exact|inf)/.test(text)) return Infinity;
  const amount = Number.parseFloat(text.replaceAll(",", ""));
  return Number.isNaN(amount) ? undefined : amount * (text.endsWith(" MB") ? 1000 : 1);
}
