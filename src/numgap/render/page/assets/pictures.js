// A site's histogram, its error by channel and its worst elements.

import { bottomAxis, fitted, leftAxis, legend, linearScale, logScale, pointing } from "./chart.js";
import { html, remark, svg } from "./dom.js";
import { counted, extent, number } from "./format.js";
import { sortableTable } from "./table.js";

/** @param {Histogram} bins @param {Run["sides"]} sides */
export function histogramFigure(bins, sides) {
  const chart = fitted((width) => drawHistogram(bins, sides, width));
  const limits = bins.limits.map(([label, value]) => `${label} ${number(value)}`);
  const range = `${bins.limits[0]?.[0]}, ${bins.limits.map(([, end]) => number(end)).join(" to ")}`;
  const isRange = bins.limits[0]?.[0] === bins.limits[1]?.[0];
  /** @type {[string, string][]} */
  const keys = [
    ["reference", sides[0]],
    ["target", sides[1]],
  ];
  if (limits.length) keys.push(["limit", isRange ? range : limits.join(", ")]);
  /** @param {string} what @param {[number, number]} counts */
  const apart = (what, [reference, target]) =>
    reference + target > 0 &&
    ` ${what}: ${reference} in the ${sides[0]}, ${target} in the ${sides[1]}.`;
  return html(
    "figure",
    { class: "histogram" },
    chart.element,
    legend(keys),
    remark(
      `Counts by ${bins.isLogarithmic ? "magnitude" : "value"}, on a log scale.`,
      bins.isLogarithmic && apart("Zeros", bins.zeros),
      html("span", { class: "bad" }, apart("Not finite", bins.nonfinite)),
    ),
  );
}

/** @param {Histogram} bins @param {Run["sides"]} sides @param {number} width */
function drawHistogram(bins, sides, width) {
  const [left, right, top, bottom] = [40, width - 14, 8, 142];
  const x = (bins.isLogarithmic ? logScale : linearScale)([bins.low, bins.high], [left, right]);
  const most = Math.max(...bins.reference, ...bins.target, 10);
  const y = logScale([0.5, most], [bottom, top]);
  const step = (right - left) / bins.reference.length;
  /** @param {number[]} counts */
  const stairs = (counts) =>
    `M${left} ${bottom}${counts.map((count) => `V${y(count || 0.5)}h${step}`).join("")}V${bottom}`;
  const limits = bins.limits.map(([, value]) => x(Number(value)));
  /** @param {number} bin */
  const edge = (bin) => {
    const part = bin / bins.reference.length;
    const { low, high } = bins;
    return number(bins.isLogarithmic ? low * (high / low) ** part : low + (high - low) * part);
  };
  const tips = pointing(
    (at) => (at >= left && at < right ? Math.floor((at - left) / step) : undefined),
    (bin) =>
      `${edge(bin)} to ${edge(bin + 1)}\n${sides[0]} ${bins.reference[bin]}, ${sides[1]} ${bins.target[bin]}`,
  );
  return svg(
    "svg",
    { width, height: bottom + 20, role: "img", "aria-label": "Histogram", ...tips },
    leftAxis(y, [left, right], logScale([1, most], [0, 1]).ticks(3)),
    svg("path", { class: "reference", d: stairs(bins.reference) }),
    svg("path", { class: "target", d: stairs(bins.target) }),
    limits
      .filter((at) => at > left - 1 && at < right + 1)
      .map((at) => svg("line", { class: "limit", x1: at, x2: at, y1: 0, y2: bottom })),
    bottomAxis(x, bottom, x.ticks(width / 80)),
  );
}

/** @param {Channels} channels */
export function channelFigure(channels) {
  const errors = channels.errors.map(Number);
  const most = extent(errors)[1] || 1;
  const chart = fitted((width) => {
    const [left, right, top, bottom] = [52, width - 14, 8, 78];
    const y = linearScale([0, most], [bottom, top]);
    const step = (right - left) / errors.length;
    const x = linearScale([-0.5, errors.length * channels.width - 0.5], [left, right]);
    const bars = errors.map((error, bar) => {
      const peak = y(Math.min(error, most));
      const kind = Number.isFinite(error) ? "bar" : "bar broken";
      const size = { width: Math.max(step - 1, 1), height: bottom - peak };
      return svg("rect", { class: kind, x: left + bar * step, y: peak, ...size });
    });
    const tips = pointing(
      (at) => (at >= left && at < right ? Math.floor((at - left) / step) : undefined),
      (bar) =>
        `${channels.width > 1 ? "from " : ""}channel ${bar * channels.width}: ${number(errors[bar])}`,
    );
    return svg(
      "svg",
      { width, height: bottom + 20, role: "img", "aria-label": "Error by channel", ...tips },
      leftAxis(y, [left, right], y.ticks(2)),
      bars,
      bottomAxis(x, bottom, x.ticks(width / 80).filter(Number.isInteger)),
    );
  });
  const bar = channels.width > 1 ? ` A bar is the worst of ${channels.width}.` : "";
  const along = `dimension ${channels.dim} (${counted(channels.count, "channel")})`;
  const isBroken = !errors.every(Number.isFinite);
  const worst = isBroken ? "is the first whose error is not finite" : "has the most";
  const caption = `Local RMS error along ${along}; channel ${channels.worst} ${worst}.${bar}`;
  const keys = isBroken && legend([["broken", "not finite"]]);
  return html("figure", {}, chart.element, keys, remark(caption));
}

/** @param {Picture} picture @param {Run["sides"]} sides */
export function worstElements({ worst, samples }, [reference, target]) {
  /** @typedef {Picture["worst"][number]} Worst */
  /** @type {import("./table.js").Column<Worst>[]} */
  const columns = [
    { title: "sample", cell: (row) => String(row[0]) },
    {
      title: "position",
      cell: (row) => html("span", { class: "whole" }, `[${row[1].join(", ")}]`),
    },
    { title: reference.replace(" model", ""), isNumber: true, cell: (row) => row[2] },
    { title: "expected", isNumber: true, cell: (row) => row[3] },
    { title: target, isNumber: true, cell: (row) => row[4] },
  ];
  return [
    sortableTable("elements", columns.slice(samples > 1 ? 0 : 1), worst).element,
    remark(
      `Expected is what PyTorch makes of the ${target}'s own inputs, before any rounding here.`,
    ),
  ];
}
