import { card, fill, html, remark } from "./dom.js";
import { decibelAxis, errorLegend, errorPlot } from "./error_plot.js";
import { comparable, decibels, moduleLabel, percent, sum } from "./format.js";
import { byImportance, grouped } from "./load.js";
import { shareBar } from "./overview.js";
import { link, navigate, picked, state } from "./state.js";
import { sortableTable } from "./table.js";

/** @typedef {{ path: string, share: number, worst: number, leading: Site }} ModuleError */

/** @param {Run} run @returns {View} */
export function errorView(run) {
  const plot = errorPlot(run, decibelAxis([run]), 340);
  const deepest = run.sites.reduce(
    (most, site) => Math.max(most, site.module.split(".").length),
    1,
  );
  const chosenDepth = () =>
    Math.min(Math.max(Math.round(Number(state.depth)) || deepest, 1), deepest);
  let depth = chosenDepth();
  /** @type {import("./table.js").Column<ModuleError>[]} */
  const columns = [
    { title: "share", isNumber: true, cell: (row) => percent(row.share), key: (row) => row.share },
    { title: "", cell: (row) => shareBar(row.share) },
    {
      title: "module",
      cell: (row) => link({ site: row.leading.name }, { class: "path" }, moduleLabel(row.path)),
      key: (row) => row.path,
    },
    {
      title: "worst local SNR",
      isNumber: true,
      isLowFirst: true,
      cell: (row) => decibels(row.worst),
      key: (row) => row.worst,
    },
  ];
  const table = sortableTable("modules", columns, errorsByModule(run, depth), (row) => ({
    "data-key": row.path,
  }));
  const label = html("span", { class: "dim" });
  /** @param {{ target: HTMLInputElement }} event */
  const oninput = ({ target }) =>
    navigate({ depth: target.valueAsNumber === deepest ? undefined : target.value });
  const slider = html("input", { type: "range", min: 1, max: deepest, oninput });
  const element = html(
    "div",
    { class: "column" },
    card(
      `Error through the model${run.isSimulated ? " (simulated)" : ""}`,
      remark("Each site's SNR, worse towards the top. A fault lies far above its noise floor."),
      plot.element,
      errorLegend(run),
    ),
    card(
      "Shares by module",
      deepest > 1 && html("label", { class: "toolbar" }, slider, label),
      table.element,
    ),
  );
  const update = () => {
    plot.update();
    if (depth !== chosenDepth()) {
      depth = chosenDepth();
      table.show(errorsByModule(run, depth));
    }
    slider.valueAsNumber = depth;
    fill(label, depth === deepest ? "innermost modules" : `depth ${depth}`);
    table.mark(prefix(picked(run).module, depth));
  };
  return { element, update };
}

/** Largest share first. @param {Run} run @returns {ModuleError[]} */
export function errorsByModule(run, depth = Infinity) {
  const groups = grouped(byImportance(run), (site) => prefix(site.module, depth) ?? "");
  const rows = [...groups].map(([path, sites]) => ({
    path,
    share: sum(sites.map((site) => Number(site.share))),
    worst: worstSnr(sites),
    leading: sites[0],
  }));
  return rows.sort((a, b) => b.share - a.share || a.worst - b.worst);
}

/** @param {Site[]} sites */
export function worstSnr(sites) {
  return sites.reduce((worst, site) => Math.min(worst, comparable(site.local)), Infinity);
}

/** @param {string | undefined} path @param {number} depth */
function prefix(path, depth) {
  return path?.split(".").slice(0, depth).join(".");
}
