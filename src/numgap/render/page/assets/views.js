import { drawBlocks } from "./blocks.js";
import { card } from "./dom.js";
import { errorView } from "./error_view.js";
import { graphView } from "./graph_view.js";
import { overviewView } from "./overview.js";
import { sitesView } from "./sites_view.js";
import { sourceView } from "./source_view.js";
import { togetherView } from "./together_view.js";
import { trainingView } from "./training.js";

/** @typedef {{ id: string, title: string, open: () => View, hasPanel?: boolean }} Tab */

/** Those that the run has something for. @param {Report} report @param {Run} run @returns {Tab[]} */
export function tabsOf(report, run) {
  const [{ grid }, { together }] = [run, report];
  const hasSites = run.sites.length > 0;
  return [
    together !== null && {
      id: "together",
      title: "Side by side",
      open: () => togetherView(report, together),
    },
    { id: "overview", title: "Overview", open: () => overviewView(run) },
    hasSites && { id: "error", title: "Error", open: () => errorView(run), hasPanel: true },
    run.nodes.length > 0 && {
      id: "graph",
      title: "Graph",
      open: () => graphView(run),
      hasPanel: true,
    },
    grid?.leading != null && {
      id: "training",
      title: "Training",
      open: () => trainingView(report, run, grid),
    },
    run.lines.length > 0 && {
      id: "source",
      title: "Source",
      open: () => sourceView(report, run),
      hasPanel: true,
    },
    hasSites && { id: "sites", title: "Sites", open: () => sitesView(run), hasPanel: true },
    ...run.sections.map(({ id, title, blocks }) => ({
      id,
      title,
      open: () => ({ element: card("", drawBlocks(run, blocks, id)) }),
    })),
  ].filter((tab) => tab !== false);
}
