// Quality against cost, for each set of changes that a repair passed.

import {
  bottomAxis,
  dotsPath,
  fitted,
  leftAxis,
  legend,
  linearScale,
  linePath,
  nearest,
  pointing,
} from "./chart.js";
import { card, remark, svg } from "./dom.js";
import { bytes, comparable, counted, decibels, extent, number } from "./format.js";

/** @param {Run} run */
export function tradeOffCard({ tradeOffs }) {
  if (tradeOffs.length < 2) return undefined;
  const steps = tradeOffs.map(([changes, snr, added, isBuilt]) => ({
    changes,
    snr: comparable(snr),
    added,
    isBuilt,
  }));
  // Changes that cost next to nothing would all stand at one size.
  const isBySize =
    steps.every(({ added }) => added !== null && added >= 0) && steps.some(({ added }) => added);
  const costs = steps.map((step) => (isBySize ? Number(step.added) : step.changes));
  const [low, high] = extent(steps.map(({ snr }) => snr));
  const special = [-Infinity, Infinity].filter((end) => steps.some(({ snr }) => snr === end));
  const chart = fitted((width) => {
    const [left, right, top, bottom] = [special.length ? 64 : 52, width - 24, 12, 204];
    const inset = special.length ? 30 : 8;
    const scale = linearScale([Math.floor(low), Math.ceil(high)], [bottom - inset, top + inset]);
    /** @param {number} snr */
    const y = (snr) => (Number.isFinite(snr) ? scale(snr) : snr > 0 ? top : bottom - 8);
    const x = linearScale(extent(costs), [left + 12, right]);
    const points = steps.map((step, index) => ({ ...step, x: x(costs[index]), y: y(step.snr) }));
    /** @param {boolean} isBuilt @returns {[number, number][]} */
    const places = (isBuilt) => points.filter((p) => p.isBuilt === isBuilt).map((p) => [p.x, p.y]);
    const tips = pointing(
      (atX, atY) => nearest(points, (p) => Math.hypot(p.x - atX, p.y - atY)),
      (p) =>
        `${counted(p.changes, "change")}, ${p.isBuilt ? "built" : "simulated"}\n` +
        `${decibels(p.snr)}${p.added === null ? "" : `, ${bytes(p.added)} more`}`,
    );
    const measured = steps.some(({ snr }) => Number.isFinite(snr)) ? scale.ticks(4) : [];
    const ticks = x.ticks(width / 110).filter(Number.isInteger);
    return svg(
      "svg",
      { width, height: bottom + 38, role: "img", "aria-label": "Trade-off curve", ...tips },
      leftAxis(y, [left, right], [...measured, ...special], (tick) =>
        decibels(tick).replace(".0", ""),
      ),
      svg("path", {
        class: "simulated",
        d: linePath([...places(true).slice(0, 1), ...places(false)]),
      }),
      svg("path", { class: "dots total", "stroke-width": 6, d: dotsPath(places(false)) }),
      svg("path", { class: "dots local", "stroke-width": 11, d: dotsPath(places(true)) }),
      bottomAxis(x, bottom, ticks, isBySize ? bytes : number),
      svg(
        "text",
        { class: "tick middle", x: (left + right) / 2, y: bottom + 34 },
        isBySize ? "added size" : "changes",
      ),
    );
  });
  /** @type {[string, string][]} */
  const keys = [["dot local", "built, and run on the target"]];
  if (steps.some(({ isBuilt }) => !isBuilt)) keys.push(["dot total", "simulated"]);
  return card(
    "Trade-offs on the way",
    remark("The output's SNR with each set of changes. Higher is better."),
    chart.element,
    legend(keys),
  );
}
