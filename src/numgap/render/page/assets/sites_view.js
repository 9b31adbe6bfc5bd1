import { card, html } from "./dom.js";
import { comparable, decibels, moduleLabel, percent } from "./format.js";
import { lineKey, lineLink, link, picked } from "./state.js";
import { sortableTable } from "./table.js";

/** @param {Run} run @returns {View} */
export function sitesView(run) {
  /** @param {Site} site */
  const place = (site) => (site.lines.length ? lineKey(run, site.lines[0]) : "");
  /** @param {Site} site */
  const maker = (site) => site.kernel ?? [site.format, site.kind].join(" ").trim();
  /** @param {Site} site */
  const ownName = ({ name, module }) =>
    name.startsWith(`${module}.`) ? name.slice(module.length + 1) : name;
  /** @param {string} title @param {"local" | "total"} field @returns {import("./table.js").Column<Site>} */
  const snr = (title, field) => ({
    title,
    isNumber: true,
    cell: (site) => decibels(site[field]),
    key: (site) => comparable(site[field]),
  });
  /** @type {import("./table.js").Column<Site>[]} */
  const columns = [
    {
      title: "module",
      cell: (site) => [
        link({ site: site.name }, { class: "path" }, moduleLabel(site.module)),
        site.isFault && html("span", { class: "pill bad" }, "fault"),
      ],
      key: (site) => site.module,
    },
    {
      title: "share",
      isNumber: true,
      cell: (site) => percent(site.share),
      key: (site) => Number(site.share),
    },
    snr("local", "local"),
    snr("accumulated", "total"),
    {
      title: "site",
      cell: (site) => html("span", { class: "path" }, ownName(site)),
      key: (site) => site.name,
    },
    { title: "kernel", cell: (site) => html("span", { class: "whole" }, maker(site)), key: maker },
    {
      title: "line",
      cell: (site) => site.lines.length > 0 && lineLink(run, site.lines[0]),
      key: place,
    },
  ];
  const table = sortableTable(columns, run.sites, (site) => ({ "data-key": site.name }));
  /** @param {{ target: HTMLInputElement }} event */
  const oninput = ({ target }) => {
    const words = target.value.toLowerCase().split(/\s+/);
    /** @param {Site} site */
    const text = (site) =>
      [site.name, site.module, maker(site), place(site)].join(" ").toLowerCase();
    table.show(run.sites.filter((site) => words.every((word) => text(site).includes(word))));
  };
  const filter = html("input", {
    type: "search",
    placeholder: "Filter",
    "aria-label": "Filter the sites",
    oninput,
  });
  const title = `Every site, in execution order${run.isSimulated ? " (simulated)" : ""}`;
  return {
    element: card(title, html("div", { class: "toolbar" }, filter), table.element),
    update: () => table.reveal(picked(run).site?.name),
  };
}
