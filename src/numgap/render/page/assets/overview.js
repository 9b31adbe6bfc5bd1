// The first screen.

import { drawBlocks } from "./blocks.js";
import { excerpt, textOfLine } from "./code.js";
import { card, fill, html } from "./dom.js";
import { moduleLabel, number, operatorName } from "./format.js";
import { grouped } from "./load.js";
import { nextCard } from "./next_commands.js";
import { causePill, jumps } from "./panel.js";
import { histogramFigure } from "./pictures.js";
import { oneTabStop } from "./rows.js";
import { lineKey, lineLink, link, picked } from "./state.js";
import { tradeOffCard } from "./trade_offs.js";
import { heatMapCard } from "./training.js";

const MOST_NOTED_LINES = 3;

/** @param {Run} run @returns {View} */
export function overviewView(run) {
  const summary = run.summary.length > 0 && card("", drawBlocks(run, run.summary, "overview"));
  if (!run.facts.length) {
    const heatMap = run.grid?.leading && heatMapCard(run, run.grid, true);
    const beside = [tradeOffCard(run), heatMap?.element, ...notedLines(run)].filter(Boolean);
    const columns = [summary, beside.length > 0 && html("div", { class: "column" }, beside)];
    return { element: html("div", { class: beside.length ? "pair" : "column" }, columns) };
  }
  const facts = card("The run", drawBlocks(run, run.facts));
  facts.classList.add("run");
  if (!run.findings.length) return { element: html("div", { class: "column" }, summary, facts) };

  const sites = run.findings.map(
    ({ site }) => /** @type {Site} */ (run.sites.find((s) => s.name === site)),
  );
  const rows = run.findings.map((finding, rank) => findingRow(run, finding, sites[rank], rank));
  const detail = html("section", { class: "card detail" });
  const list = html("div", { class: "findings" }, rows);
  const moveStop = oneTabStop(list);
  let shown = -1;
  const update = () => {
    const rank = Math.max(sites.indexOf(/** @type {Site} */ (picked(run).site)), 0);
    if (rank === shown) return;
    rows.forEach((row, index) => {
      row.setAttribute("aria-current", String(index === rank));
    });
    moveStop();
    const isChosen = shown >= 0 || rank > 0;
    if (isChosen) rows[rank].scrollIntoView({ block: "nearest" });
    fill(detail, findingDetail(run, run.findings[rank], sites[rank], rank));
    if (isChosen) detail.firstElementChild?.scrollIntoView({ block: "nearest" });
    shown = rank;
  };
  const findings = html(
    "div",
    { class: "diagnosis" },
    html(
      "div",
      { class: "column" },
      card("Findings, with their share of the error", list),
      nextCard(run),
      facts,
    ),
    detail,
  );
  return { element: html("div", { class: "column" }, summary, findings), update };
}

/** @param {Run} run @param {Finding} finding @param {Site} site @param {number} rank */
function findingRow(run, finding, site, rank) {
  const line = site.lines.at(0);
  return link(
    { site: site.name },
    { class: "finding" },
    html("span", { class: "dim" }, String(rank + 1)),
    html("b", { class: "share" }, finding.share, shareBar(Number(finding.fraction))),
    html(
      "span",
      { class: "what" },
      html("span", { class: "path" }, moduleLabel(site.module)),
      causePill(finding),
      line !== undefined && html("code", {}, `${lineKey(run, line)}  ${textOfLine(run, line)}`),
    ),
  );
}

/** @param {number} share */
export function shareBar(share) {
  const bar = html("i");
  bar.style.width = `${Math.min(Math.max(share, 0), 1) * 100}%`;
  return html("span", { class: "meter" }, bar);
}

/** @param {Run} run @param {Finding} finding @param {Site} site @param {number} rank */
function findingDetail(run, finding, site, rank) {
  const [line, histogram] = [site.lines.at(0), run.pictures.get(site.name)?.histogram];
  const evidence = finding.evidence.map(([name, value]) =>
    html("span", {}, html("span", { class: "dim" }, `${name} `), number(value)),
  );
  return [
    html(
      "h2",
      { class: "path" },
      html("span", { class: "dim" }, `#${rank + 1} `),
      moduleLabel(site.module),
      " ",
      html("span", { class: "dim" }, finding.ops.map(operatorName).join(", ")),
    ),
    ...drawBlocks(run, finding.text),
    html("div", { class: "evidence" }, evidence),
    html("div", { class: "toolbar" }, jumps({ site: site.name }, site.node, line)),
    ...(finding.other ? [bothSides(run, site, finding.other)] : sourceOf(run, site, site.lines, 4)),
    histogram && histogramFigure(histogram, run.sides),
  ];
}

/** Links to the first lines, and the code around the very first.
 * @param {Run} run @param {Site} site @param {number[]} lines @param {number} most */
function sourceOf(run, site, lines, most) {
  const links = lines.slice(0, most).map((each) => lineLink(run, each, { site: site.name }));
  return [
    html("div", { class: "evidence" }, links),
    ...(lines.length ? excerpt(run, lines[0]) : []),
  ];
}

/** @param {Run} run @param {Site} site @param {NonNullable<Finding["other"]>} other */
function bothSides(run, site, other) {
  /** @param {string} title @param {string} label @param {number[]} lines */
  const side = (title, label, lines) =>
    html(
      "div",
      {},
      html("h3", {}, title),
      html("div", { class: "path" }, moduleLabel(label)),
      ...sourceOf(run, site, lines, 2),
    );
  return html(
    "div",
    { class: "sides" },
    side("The reference", site.module, site.lines),
    side("The other side", other.label, other.lines),
  );
}

/** For results without findings: the lines that they point at. @param {Run} run */
function notedLines(run) {
  const noted = grouped(
    run.margins.filter(({ note }) => note),
    ({ line }) => line,
  );
  return [...noted].slice(0, MOST_NOTED_LINES).map(([line, [first, ...others]]) => {
    const more = others.length ? ` And ${others.length} more at this line.` : "";
    return card(
      "",
      html("p", {}, lineLink(run, line), ` ${first.note}${more}`),
      excerpt(run, line),
    );
  });
}
