// Runs side by side.

import { drawBlocks } from "./blocks.js";
import { curvesCard } from "./curves.js";
import { card, html } from "./dom.js";
import { decibelAxis, errorLegend, errorPlot } from "./error_plot.js";
import { errorsByModule } from "./error_view.js";
import { decibels, moduleLabel, percent } from "./format.js";
import { link } from "./state.js";
import { sortableTable } from "./table.js";

/** @param {Report} report @param {Together} together @returns {View} */
export function togetherView({ runs }, { blocks, parting }) {
  const printed = card("", drawBlocks(runs[0], blocks, "together", runs));
  if (!runs[0].sites.length) {
    const curves = parting && curvesCard(runs, ...parting);
    return { element: html("div", { class: "column" }, printed, curves) };
  }
  const axis = decibelAxis(runs);
  const plots = runs.map((run, index) => {
    const plot = errorPlot(run, axis, 260, { view: "error", run: String(index) });
    return html(
      "div",
      {},
      html("h3", {}, `${run.label}${run.isSimulated ? " (simulated)" : ""}`),
      plot.element,
    );
  });
  const errors = card(
    "Error through the model",
    html("div", { class: "multiples" }, plots),
    errorLegend(runs[0]),
  );
  return {
    element: html(
      "div",
      { class: "column" },
      printed,
      errors,
      card("By module", modulesSideBySide(runs)),
    ),
  };
}

/** @param {Run[]} runs */
function modulesSideBySide(runs) {
  const tables = runs.map((run) => new Map(errorsByModule(run).map((row) => [row.path, row])));
  /** @param {string} path */
  const largest = (path) => Math.max(...tables.map((table) => table.get(path)?.share ?? 0));
  const paths = [...new Set(tables.flatMap((table) => [...table.keys()]))];
  /** @type {import("./table.js").Column<string>[]} */
  const figures = runs.flatMap(({ label }, index) => [
    {
      title: `share: ${label}`,
      isNumber: true,
      cell(path) {
        const row = tables[index].get(path);
        return (
          row &&
          link(
            { view: "error", run: String(index), site: row.leading.name },
            {},
            percent(row.share),
          )
        );
      },
      key: (path) => tables[index].get(path)?.share,
    },
    {
      title: `worst SNR: ${label}`,
      isNumber: true,
      isLowFirst: true,
      cell: (path) =>
        tables[index].has(path) && decibels(tables[index].get(path)?.worst ?? Number.NaN),
      key: (path) => tables[index].get(path)?.worst,
    },
  ]);
  /** @type {import("./table.js").Column<string>} */
  const name = {
    title: "module",
    cell: (path) => html("span", { class: "path" }, moduleLabel(path)),
    key: (path) => path,
  };
  return sortableTable(
    "together",
    [name, ...figures],
    paths.sort((a, b) => largest(b) - largest(a)),
  ).element;
}
