import { fill, html, remark } from "./dom.js";
import { counted } from "./format.js";
import { keepFresh } from "./refresh.js";
import { oneTabStop } from "./rows.js";
import { navigate, state } from "./state.js";

const ROWS_AT_ONCE = 200;

/**
 * @template Row
 * @typedef {object} Column
 * @property {string} title
 * @property {Node} [heading] It stands in place of the title.
 * @property {boolean} [isNumber]
 * @property {boolean} [isLowFirst] A low number is the bad one, as an SNR is.
 * @property {boolean} [isProse] In a stacked table, it gets a line of its own.
 * @property {(row: Row) => import("./dom.js").Child | import("./dom.js").Child[]} cell
 * @property {(row: Row) => SortKey} [key] What it sorts by.
 */

/** @typedef {number | string | undefined} SortKey A row without one comes last. */

/**
 * A click on a heading puts the worst first, a second reverses that, and a third undoes it.
 * A cut figure reads as another, so a wide table never scrolls sideways. Its names wrap, and if
 * that is not enough it is stacked, with a label at each cell.
 * @template Row
 * @param {string} name The URL holds its order under this name.
 * @param {Column<Row>[]} columns @param {Row[]} initial
 * @param {(row: Row) => import("./dom.js").Attributes} [attributesOf]
 */
export function sortableTable(name, columns, initial, attributesOf = () => ({})) {
  /** @type {StateKey} */
  const orderKey = `sort-${name}`;
  let [rows, ordered, first, shown] = [initial, initial, 0, ROWS_AT_ONCE];
  let [order, fittedTo, whyEmpty] = [state[orderKey], 0, ""];
  /** @type {string | undefined} */
  let marked;
  const [body, earlier, rest] = [html("tbody"), html("div"), html("div")];
  const moveStop = oneTabStop(body);
  /** @param {Column<Row>} column */
  const alignment = (column) => (column.isNumber ? "number" : column.isProse ? "prose" : undefined);
  const headings = columns.map((column) => {
    const orders = [column.title, `-${column.title}`];
    if (column.isNumber && !column.isLowFirst) orders.reverse();
    const onclick = () => navigate({ [orderKey]: orders[orders.indexOf(order ?? "") + 1] });
    const button =
      column.key && column.title && html("button", { type: "button", onclick }, column.title);
    const title = column.heading ?? (button || column.title);
    return html("th", { scope: "col", class: alignment(column) }, title);
  });
  const table = html("table", {}, html("thead", {}, html("tr", {}, headings)), body);
  const element = html("div", { class: "table" }, earlier, table, rest);

  /** @param {string | undefined} key Of the selected row, as in its `data-key`. */
  function mark(key) {
    marked = key;
    for (const row of body.rows) {
      row.setAttribute("aria-current", String(key !== undefined && row.dataset.key === key));
    }
    moveStop();
  }

  /** Marks a row and scrolls to it, however far down it is. @param {string | undefined} key */
  function reveal(key) {
    if (key === marked) return;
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
    // The headings stay in sight, so the first row may be far above them.
    if (table.getBoundingClientRect().top < headings[0].getBoundingClientRect().top - 1)
      element.scrollIntoView({ block: "start" });
  }

  function draw() {
    const column = columns.find(
      ({ title, key }) => key && (order === title || order === `-${title}`),
    );
    const isDescending = order !== column?.title;
    ordered = column?.key ? sorted(rows, column.key, isDescending) : rows;
    headings.forEach((heading, index) => {
      const direction = isDescending ? "descending" : "ascending";
      heading.setAttribute("aria-sort", columns[index] === column ? direction : "none");
    });
    /** @param {Row} row */
    const cells = (row) =>
      columns.map((c) => html("td", { class: alignment(c), "data-title": c.title }, c.cell(row)));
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
      !rows.length && remark(whyEmpty),
    );
    fit();
  }

  function fit() {
    fittedTo = element.clientWidth;
    if (!fittedTo) return;
    for (const layout of ["", "tight", "stacked"]) {
      table.className = layout;
      if (table.offsetWidth <= fittedTo + 1) break;
    }
  }

  draw();
  keepFresh(element, () => {
    if (order !== state[orderKey]) {
      order = state[orderKey];
      rewind();
    } else if (fittedTo !== element.clientWidth) fit();
  });
  return {
    element,
    mark,
    reveal,
    /** @param {Row[]} others @param {string} [ifNone] What to say in place of no rows. */
    show(others, ifNone = "") {
      [rows, whyEmpty] = [others, ifNone];
      rewind();
    },
  };
}

/**
 * @template Row
 * @param {Row[]} rows @param {(row: Row) => SortKey} keyOf @param {boolean} isDescending
 */
function sorted(rows, keyOf, isDescending) {
  const collator = new Intl.Collator("en", { numeric: true });
  const keyed = rows.map((row) => ({ row, key: keyOf(row) }));
  keyed.sort(({ key: a }, { key: b }) => {
    if (a === undefined || b === undefined) return +(a === undefined) - +(b === undefined);
    const order =
      typeof a === "string" ? collator.compare(a, String(b)) : +(a > Number(b)) - +(a < Number(b));
    return isDescending ? -order : order;
  });
  return keyed.map(({ row }) => row);
}
