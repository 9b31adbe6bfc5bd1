// All that is known of the selected site or operator.

import { drawBlocks, factList } from "./blocks.js";
import { excerpt, textOfLine } from "./code.js";
import { html, remark } from "./dom.js";
import { decibels, moduleLabel, number, operatorName, percent } from "./format.js";
import { channelFigure, histogramFigure, worstElements } from "./pictures.js";
import { lineLink, link, NO_SELECTION, state } from "./state.js";

/** @param {Report} report @param {Run} run @param {Picked} selection */
export function panelParts(report, run, { site, node, line, stack, subject }) {
  const operator = node === undefined ? undefined : run.nodes[node];
  const finding = run.findings.find((each) => each.site === site?.name);
  const siblings = run.sites.filter((each) => node !== undefined && each.node === node);
  const covering = site ? undefined : run.sites.find((s) => s.members?.includes(node ?? -1));
  /** @param {Site} other */
  const role = ({ name, kind }) => name.split(":")[1] ?? kind;
  /** @param {Site} other */
  const choice = (other) => {
    const isAlone = siblings.every((each) => each === other || role(each) !== role(other));
    const label = isAlone ? role(other) : other.name;
    return link({ site: other.name }, { "aria-current": other === site }, label);
  };
  return [
    html(
      "header",
      {},
      html("h2", { class: "path" }, moduleLabel(site?.module ?? operator?.module ?? "")),
      link(NO_SELECTION, { class: "button", "aria-label": "Close the panel" }, "✕"),
    ),
    html(
      "div",
      { class: "toolbar" },
      siblings.length > 1 && html("span", { class: "choices" }, siblings.map(choice)),
      jumps(subject, node, stack[0]),
    ),
    site && leadingFigures(run, site),
    finding && causePill(finding),
    ...(finding ? drawBlocks(run, finding.text.slice(0, 1)) : []),
    covering &&
      remark("It is measured as a part of ", link({ site: covering.name }, {}, covering.name), "."),
    ...(site ? tensorParts(report, run, site) : []),
    html("h3", {}, site ? "Site" : "Operator"),
    factList([
      ...(site ? siteFacts(run, site) : []),
      ...(operator ? operatorFacts(run, operator) : []),
    ]),
    stack.length > 0 && html("h3", {}, "Source stack"),
    ...(stack.length ? excerpt(run, stack[0], 2) : []),
    html(
      "ol",
      { class: "stack" },
      stack.map((each) =>
        html(
          "li",
          { "aria-current": each === line },
          lineLink(run, each, subject),
          html("code", {}, textOfLine(run, each)),
        ),
      ),
    ),
  ];
}

/** @param {Finding} finding */
export function causePill(finding) {
  return html("span", { class: finding.isUrgent ? "pill bad" : "pill" }, finding.cause);
}

/**
 * Links to the same selection in the other views.
 * @param {State} selection @param {number | undefined} node @param {number | undefined} line
 */
export function jumps(selection, node, line) {
  const views = [
    node !== undefined && "graph",
    line !== undefined && "source",
    selection.site !== undefined && "error",
  ].filter((view) => view !== false && view !== state.view);
  const links = views.map(String).map((view) => {
    const name = view === "error" ? "error plot" : view;
    return link({ view, ...selection }, { "aria-label": `Show in the ${name}` }, name);
  });
  return (
    links.length > 0 &&
    html("span", { class: "choices" }, html("span", { class: "dim whole" }, "Show in"), links)
  );
}

/** @param {Run} run @param {Site} site */
function leadingFigures({ isSimulated }, site) {
  const figures = [
    ["share", percent(site.share)],
    [`local SNR${isSimulated ? " (simulated)" : ""}`, decibels(site.local)],
    ["accumulated", decibels(site.total)],
  ];
  return html(
    "div",
    { class: "figures" },
    figures.map(([name, value]) =>
      html("div", {}, html("b", {}, value), html("span", { class: "dim" }, name)),
    ),
  );
}

/** @param {Report} report @param {Run} run @param {Site} site */
function tensorParts(report, run, site) {
  const picture = run.pictures.get(site.name);
  if (!picture) {
    const why = report.hasSource ? "are not in this report" : "were left out with --no-source";
    return [remark(`The tensors' values ${why}.`)];
  }
  const { histogram, channels, worst, samples } = picture;
  const shape = `[${picture.shape.join(", ")}]`;
  const what = samples > 1 ? `${samples} samples, the first of ${shape}` : shape;
  return [
    html("h3", {}, `Values of ${what}`),
    histogram ? histogramFigure(histogram, run.sides) : remark("It has no finite value."),
    ...(channels ? [html("h3", {}, "Error by channel"), channelFigure(channels)] : []),
    ...(worst.length
      ? [html("h3", {}, "Worst elements"), ...worstElements(picture, run.sides)]
      : []),
  ];
}

/** @param {Run} run @param {Site} site @returns {Parameters<typeof factList>[0]} */
function siteFacts(run, site) {
  const { range, floor } = site;
  const members = site.members?.map((member) => operatorName(run.nodes[member].op)).join(", ");
  return [
    ["site", `${site.name} (${site.kind}, stage ${site.stage})`],
    ["pass", site.isBackward && "backward"],
    ["noise floor", floor !== undefined && decibels(floor)],
    ["largest error", number(site.largest)],
    ["kernel", site.kernel],
    [site.isFused ? "fused from" : "spans", members],
    ["headroom", range && `${number(range[1])}× in ${range[0]}; ${percent(range[2])} underflow`],
  ];
}

/** @param {Run} run @param {Operator} operator @returns {Parameters<typeof factList>[0]} */
function operatorFacts(run, { name, op, partition, reason, time }) {
  return [
    ["operator", `${op} (${name})`],
    ["runs in", partition !== undefined && run.partitions[partition]],
    ["not delegated", reason],
    ["time", time !== undefined && `${number(time)} ${run.timeUnit}`],
  ];
}
