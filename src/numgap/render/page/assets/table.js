import { fill, html } from "./dom.js";
import { counted } from "./format.js";

const ROWS_AT_ONCE = 200;

/**
 * @template Row
 * @typedef {object} Column
 * @property {string} title
 * @property {boolean} [isNumber]
 * @property {boolean} [isProse] On a phone, it gets a line of its own.
 * @property {(row: Row) => import("./dom.js").Child | import("./dom.js").Child[]} cell
 * @property {(row: Row) => number | string} [key] What it sorts by.
 */

/**
 * A click on a heading sorts by it, a second reverses that, and a third undoes it.
 * @template Row
 * @param {Column<Row>[]} columns @param {Row[]} initial
 * @param {(row: Row) => import("./dom.js").Attributes} [attributesOf]
 */
export function sortableTable(columns, initial, attributesOf = () => ({})) {
  let [rows, ordered, shown, sortedBy, clicks] = [initial, initial, ROWS_AT_ONCE, -1, 0];
  let first = 0;
  /** @type {string | undefined} */
  let marked;
  const [body, earlier, rest] = [html("tbody"), html("div"), html("div")];
  /** @param {Column<Row>} column */
  const alignment = (column) => (column.isNumber ? "number" : column.isProse ? "prose" : undefined);
  const headings = columns.map((column, index) => {
    const onclick = () => {
      [clicks, sortedBy] = [sortedBy === index ? (clicks + 1) % 3 : 1, index];
      rewind();
    };
    const isSortable = column.key && column.title;
    const title = isSortable
      ? html("button", { type: "button", onclick }, column.title)
      : column.title;
    return html("th", { scope: "col", class: alignment(column) }, title);
  });

  /** @param {string | undefined} key Of the selected row, as in its `data-key`. */
  function mark(key) {
    marked = key;
    for (const row of body.rows) {
      row.setAttribute("aria-current", String(key !== undefined && row.dataset.key === key));
    }
  }

  /** Marks a row and scrolls to it, however far down it is. @param {string | undefined} key */
  function reveal(key) {
    const index = ordered.findIndex((row) => attributesOf(row)["data-key"] === key);
    if (index >= shown || (index >= 0 && index < first)) {
      // Thousands of rows would take seconds to lay out.
      [first, shown] = [Math.max(index - ROWS_AT_ONCE / 2, 0), index + ROWS_AT_ONCE / 2];
      draw();
    }
    mark(key);
    body.rows[index - first]?.scrollIntoView({ block: "nearest" });
  }

  function rewind() {
    [first, shown] = [0, ROWS_AT_ONCE];
    draw();
  }

  function draw() {
    const column = clicks ? columns[sortedBy] : undefined;
    const isDescending = (clicks === 1) === Boolean(column?.isNumber);
    ordered = column?.key ? sorted(rows, column.key, isDescending) : rows;
    headings.forEach((heading, index) => {
      const order = isDescending ? "descending" : "ascending";
      heading.setAttribute("aria-sort", column && index === sortedBy ? order : "none");
    });
    /** @param {Row} row */
    const cells = (row) => columns.map((c) => html("td", { class: alignment(c) }, c.cell(row)));
    fill(
      body,
      ordered.slice(first, shown).map((row) => html("tr", attributesOf(row), cells(row))),
    );
    mark(marked);
    const onclick = () => {
      shown += 5 * ROWS_AT_ONCE;
      draw();
    };
    const back = { type: "button", class: "button", onclick: rewind };
    fill(earlier, first > 0 && html("button", back, `Go back over ${counted(first, "row")}`));
    const label = `Show more of the other ${counted(rows.length - shown, "row")}`;
    fill(
      rest,
      rows.length > shown && html("button", { type: "button", class: "button", onclick }, label),
    );
  }

  draw();
  const table = html("table", {}, html("thead", {}, html("tr", {}, headings)), body);
  return {
    element: html("div", { class: "scrolls" }, earlier, table, rest),
    mark,
    reveal,
    /** @param {Row[]} others */
    show(others) {
      rows = others;
      rewind();
    },
  };
}

/**
 * @template Row
 * @param {Row[]} rows @param {(row: Row) => number | string} keyOf @param {boolean} isDescending
 */
function sorted(rows, keyOf, isDescending) {
  const collator = new Intl.Collator("en", { numeric: true });
  const keyed = rows.map((row) => ({ row, key: keyOf(row) }));
  keyed.sort(({ key: a }, { key: b }) => {
    const order =
      typeof a === "string" ? collator.compare(a, String(b)) : +(a > Number(b)) - +(a < Number(b));
    return isDescending ? -order : order;
  });
  return keyed.map(({ row }) => row);
}
