// What a box's colour and figure stand for.

import { worstSnr } from "./error_view.js";
import { decibels, extent, number, percent, sum } from "./format.js";

/** @typedef {{ heat: number, text: string, isCool?: boolean }} Shade */
/** @typedef {{ name: string, legend: string, shade: (box: Box) => Shade | undefined }} Colouring */

/** Those that the run has data for. @param {Run} run @returns {Colouring[]} */
export function colourings(run) {
  const hasTimes = run.moduleTimes.length > 0 || run.nodes.some(({ time }) => time !== undefined);
  return [
    run.sites.some(({ share }) => share) && byShare(run),
    run.sites.length > 0 && byError(run),
    run.nodes.some(({ leftOut }) => leftOut !== undefined) && byDelegate(run),
    hasTimes && byTime(run),
  ].filter((colouring) => colouring !== false);
}

/** @param {Run} run @param {Box} box */
export function sitesIn(run, box) {
  return box.operators.flatMap((operator) => run.sitesByNode.get(operator) ?? []);
}

/** @param {Run} run @returns {Colouring} */
function byShare(run) {
  /** @param {Site[]} sites */
  const shareOf = (sites) => sum(sites.map((site) => Number(site.share)));
  const largest = extent(run.nodes.map((_, node) => shareOf(run.sitesByNode.get(node) ?? [])))[1];
  // A finding of the export has no operator, and may leave them nothing.
  const most = largest >= 0.01 ? largest : 1;
  return {
    name: "share",
    legend: `share of the error, 0 to ${percent(most)}`,
    shade(box) {
      const sites = sitesIn(run, box);
      const share = shareOf(sites);
      return sites.length
        ? { heat: Math.max(share / most, 0) ** 0.7, text: percent(share) }
        : undefined;
    },
  };
}

/** @param {Run} run @returns {Colouring} */
function byError(run) {
  const worst = Math.min(extent(run.sites.map(({ local }) => Number(local)))[0], 40);
  return {
    name: "error",
    legend: `worst local SNR, from ${decibels(worst + 40)} to ${decibels(worst)}`,
    shade(box) {
      const sites = sitesIn(run, box);
      const snr = worstSnr(sites);
      return sites.length
        ? { heat: Math.max(1 - (snr - worst) / 40, 0), text: decibels(snr) }
        : undefined;
    },
  };
}

/** @param {Run} run @returns {Colouring} */
function byDelegate(run) {
  return {
    name: "delegate",
    legend: "from delegated to left out",
    shade(box) {
      const known = box.operators.flatMap((operator) => run.nodes[operator].leftOut ?? []);
      const left = known.filter(Boolean).length;
      if (!known.length) return undefined;
      if (!left) return { heat: 0.45, text: "delegated", isCool: true };
      const one = known[0] < 1 ? "partly out" : "left out";
      return {
        heat: 0.25 + (0.75 * sum(known)) / known.length,
        text: box.children.length ? `${left} left out` : one,
      };
    },
  };
}

/** @param {Run} run @returns {Colouring} */
function byTime(run) {
  const own = new Map(run.moduleTimes);
  /** @param {Box} box @returns {number[]} */
  const timesIn = (box) => {
    const whole = box.module === undefined ? undefined : own.get(box.module);
    const time = box.operator === undefined ? undefined : run.nodes[box.operator].time;
    if (whole === undefined) return time === undefined ? box.children.flatMap(timesIn) : [time];
    return [whole, ...box.children.flatMap(modulesIn).flatMap(timesIn)];
  };
  /** @param {Box} box @returns {Box[]} */
  const modulesIn = (box) => (box.module === undefined ? box.children.flatMap(modulesIn) : [box]);
  const most = extent([...own.values(), ...run.nodes.map(({ time }) => time ?? 0)])[1] || 1;
  return {
    name: "time",
    legend: `time up to ${number(most)} ${run.timeUnit}, without what was timed only as a partition`,
    shade(box) {
      const times = timesIn(box);
      return times.length
        ? { heat: (sum(times) / most) ** 0.7, text: `${number(sum(times))} ${run.timeUnit}` }
        : undefined;
    },
  };
}
