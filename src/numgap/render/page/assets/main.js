import { hideTip } from "./chart.js";
import { fill, html } from "./dom.js";
import { runTitle, verdictParts } from "./header.js";
import { heldFocus, keyHelp, onKey } from "./keyboard.js";
import { loadReport } from "./load.js";
import { panelParts } from "./panel.js";
import { refreshAll } from "./refresh.js";
import { searchBox } from "./search.js";
import { followState, link, picked, state } from "./state.js";
import { restoreTheme, toggleTheme } from "./theme.js";
import { tabsOf } from "./views.js";

/** @param {Report} report */
function start(report) {
  const currentRun = () => report.runs[Number(state.run)] ?? report.runs[0];
  const search = searchBox(currentRun);
  const [title, verdict] = [html("div", { class: "title" }), html("h1")];
  const [tabs, main, panel] = [
    html("nav", { "aria-label": "Views" }),
    html("main"),
    html("aside", { "aria-label": "Selection" }),
  ];
  const theme = html(
    "button",
    { type: "button", class: "button", "aria-label": "Switch the theme", onclick: toggleTheme },
    "◐",
  );
  fill(
    document.body,
    html(
      "header",
      {},
      html(
        "div",
        { class: "top" },
        html("b", { class: "brand" }, "numgap"),
        title,
        search.element,
        theme,
      ),
      verdict,
      tabs,
    ),
    html("div", { class: "workspace" }, main, panel),
    html(
      "footer",
      { class: "wide-only" },
      keyHelp(report.runs),
      html("span", { class: "spacer" }),
      `numgap ${report.version}`,
    ),
  );

  /** @type {{ run: Run, key: string, view: View } | undefined} */
  let shown;
  /** How far each view was scrolled, to return to. @type {Map<string, number>} */
  const scrolled = new Map();
  let inPanel = "";
  followState(() => {
    const run = currentRun();
    const all = tabsOf(report, run);
    const tab = all.find(({ id }) => id === state.view) ?? all[0];
    const restoreFocus = heldFocus();
    hideTip();
    if (run !== shown?.run) {
      fill(
        tabs,
        all.map(({ id, title }) => link({ view: id }, { "data-view": id }, title)),
      );
    }
    const key = `${report.runs.indexOf(run)} ${tab.id}`;
    const isNew = key !== shown?.key;
    if (!shown || isNew) {
      if (shown) scrolled.set(shown.key, main.scrollTop);
      shown = { run, key, view: tab.open() };
      const together = tab.id === "together" ? report.together : null;
      document.body.dataset.view = tab.id;
      fill(title, runTitle(report, run, together !== null));
      fill(verdict, verdictParts(run, (together ?? run).headline));
      for (const each of tabs.querySelectorAll("a"))
        each.setAttribute("aria-current", String(each.dataset.view === tab.id));
      const current = tabs.querySelector("[aria-current=true]");
      if (current instanceof HTMLElement)
        tabs.scrollLeft = current.offsetLeft - tabs.clientWidth / 2;
      fill(main, shown.view.element);
    }
    const selection = picked(run);
    panel.hidden = !tab.hasPanel || (!selection.site && selection.node === undefined);
    const subject = JSON.stringify([state.run, selection.subject]);
    const panelTop = subject === inPanel ? panel.scrollTop : 0;
    inPanel = subject;
    fill(panel, !panel.hidden && panelParts(report, run, selection));
    refreshAll();
    panel.scrollTop = panelTop;
    if (isNew) main.scrollTop = scrolled.get(key) ?? 0;
    shown.view.update?.();
    restoreFocus();
  });
  addEventListener("keydown", (event) => {
    const views = tabsOf(report, currentRun()).map(({ id }) => id);
    onKey(event, currentRun(), views, search.focus);
  });
}

restoreTheme();
start(await loadReport());
