import { breakable, card, fill, html } from "./dom.js";
import { comparable, counted, decibels, moduleLabel, percent } from "./format.js";
import { lineKey, lineLink, link, navigate, picked, state } from "./state.js";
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
    isLowFirst: true,
    cell: (site) => decibels(site[field]),
    key: (site) => comparable(site[field]),
  });
  /** @type {import("./table.js").Column<Site>[]} */
  const columns = [
    {
      title: "module",
      cell: (site) => [
        link({ site: site.name }, { class: "path" }, moduleLabel(site.module)),
        site.isBackward && html("span", { class: "pill" }, "backward"),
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
    snr("local SNR", "local"),
    snr("accumulated SNR", "total"),
    {
      title: "site",
      cell: (site) => html("span", { class: "path" }, breakable(ownName(site), 12)),
      key: (site) => site.name,
    },
    { title: "kernel", cell: (site) => breakable(maker(site), 12), key: maker },
    {
      title: "line",
      cell: (site) => site.lines.length > 0 && lineLink(run, site.lines[0], { site: site.name }),
      key: place,
    },
  ];
  /** @param {Site} site */
  const text = (site) =>
    [
      site.name,
      site.module,
      maker(site),
      place(site),
      site.isBackward && "backward",
      site.isFault && "fault",
    ]
      .filter(Boolean)
      .join(" ")
      .toLowerCase();
  const matching = () => {
    const words = (state.filter ?? "").toLowerCase().split(/\s+/);
    return run.sites.filter((site) => words.every((word) => text(site).includes(word)));
  };
  const table = sortableTable("sites", columns, run.sites, (site) => ({ "data-key": site.name }));
  /** @type {HTMLInputElement} */
  const filter = html("input", {
    type: "search",
    placeholder: "Filter",
    "aria-label": "Filter the sites",
    oninput: () => navigate({ filter: filter.value || undefined }),
  });
  const count = html("span", { class: "dim", role: "status" });
  let filteredBy = "";
  const update = () => {
    const [wanted, sites] = [state.filter ?? "", matching()];
    if (filter.value !== wanted) filter.value = wanted;
    if (wanted !== filteredBy) table.show(sites, `No site matches “${wanted}”.`);
    filteredBy = wanted;
    const all = counted(run.sites.length, "site");
    const order = state["sort-sites"] ? "" : ", in execution order";
    fill(count, `${wanted && `${sites.length.toLocaleString("en")} of `}${all}${order}`);
    table.reveal(picked(run).site?.name);
  };
  const title = `Sites${run.isSimulated ? " (simulated)" : ""}`;
  return {
    element: card(title, html("div", { class: "toolbar" }, filter, count), table.element),
    update,
  };
}
