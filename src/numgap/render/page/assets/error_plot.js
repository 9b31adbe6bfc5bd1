// Local and accumulated error in execution order, against the noise floor.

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
import { svg } from "./dom.js";
import { comparable, decibels, extent, moduleName, percent } from "./format.js";
import { navigate, picked } from "./state.js";

const [ROOM_FOR_RANK, DEPTH_DB] = [100, 55];

/** What the runs' plots have in common. @param {Run[]} runs */
export function decibelAxis(runs) {
  const sites = runs.flatMap((run) => run.sites);
  const [low, high] = extent(
    sites.flatMap((s) => [s.local, s.total, s.floor ?? Number.NaN]).map(Number),
  );
  const faults = sites.filter(({ isFault }) => isFault).map(({ floor }) => Number(floor ?? high));
  const worstOfEach = runs.map((run) => extent(run.sites.map(({ total }) => Number(total)))[0]);
  // Errors far below the worst would take the room of those that matter.
  const needed = extent([
    ...worstOfEach.map((snr) => snr + DEPTH_DB),
    ...faults.map((snr) => snr + 5),
  ])[1];
  const best = Math.ceil(Math.min(high, needed) / 10) * 10;
  const drawn = sites.flatMap((s) => [s.local, s.total]).map(comparable);
  return {
    range: /** @type {[number, number]} */ ([Math.min(Math.floor(low / 10) * 10, best - 10), best]),
    isBroken: drawn.includes(-Infinity),
    isCut: drawn.some((snr) => snr > best && snr < Infinity),
  };
}

/** @param {Run} run */
export function errorLegend({ sides }) {
  return legend([
    ["dot local", "local: what the site adds"],
    ["total", `accumulated: against the ${sides[0]}`],
    ["floor", "noise floor: the most that rounding explains"],
    ["dot ring", "finding"],
  ]);
}

/**
 * @param {Run} run @param {ReturnType<typeof decibelAxis>} axis @param {number} height
 * @param {State} [destination] Where a click leads, beside the site.
 */
export function errorPlot(run, { range, isBroken, isCut }, height, destination = {}) {
  const { sites } = run;
  return fitted((width) => {
    const [left, right, top, bottom] = [isBroken ? 62 : 50, width - 8, 24, height - 36];
    const scale = linearScale(range, [top + (isBroken ? 22 : 0), bottom - 30]);
    /** @param {Figure} figure */
    const y = (figure) => {
      const snr = comparable(figure);
      return snr > range[1] ? bottom - 8 : snr === -Infinity ? top : scale(snr);
    };
    const x = linearScale([0, sites.length - 1], [left + 12, right - 12]);
    const points = sites.map((site, index) => ({ site, index, x: x(index), y: y(site.local) }));
    // A weight's error has no history, and the export's is that of the whole output.
    const flowing = points.filter(({ site }) => !["weight", "export"].includes(site.kind));
    const reach = Math.min(Math.max((right - left) / sites.length / 2, 1), 10);
    const floors = points.map(({ site: { floor = Infinity }, x: at }) =>
      Number(floor) > range[1] ? "" : `M${at - reach} ${y(floor)}h${2 * reach}`,
    );
    const selected = points[sites.indexOf(/** @type {Site} */ (picked(run).site))];
    const marks = run.findings.flatMap((finding, rank) => {
      const point = points.find(({ site }) => site.name === finding.site);
      if (!point || (rank >= width / ROOM_FOR_RANK && !finding.isUrgent)) return [];
      return [
        svg("circle", { class: "ring", cx: point.x, cy: point.y, r: 7 }),
        svg("text", { class: "rank middle", x: point.x, y: point.y - 11 }, String(rank + 1)),
      ];
    });
    const tips = pointing(
      (atX, atY) => nearest(points, (p) => Math.hypot(3 * (p.x - atX), p.y - atY)).site,
      (site) =>
        `${moduleName(site.module)}, ${site.kind}\nlocal ${decibels(site.local)}, ` +
        `accumulated ${decibels(site.total)}\nshare ${percent(site.share)}`,
      (site) => navigate({ ...destination, site: site.name }),
    );
    const ticks = [...(isBroken ? [-Infinity] : []), ...scale.ticks(height / 70), Infinity];
    return svg(
      "svg",
      { width, height, class: "clickable", role: "img", "aria-label": "Error by site", ...tips },
      leftAxis(y, [left, right], ticks, (tick) =>
        tick === Infinity && isCut ? "better" : decibels(tick).replace(".0", ""),
      ),
      selected &&
        svg("line", { class: "cursor", x1: selected.x, x2: selected.x, y1: 0, y2: bottom }),
      svg("path", { class: "floor", d: floors.join("") }),
      svg("path", { class: "total", d: linePath(flowing.map((p) => [p.x, y(p.site.total)])) }),
      svg("path", {
        class: "dots local",
        "stroke-width": Math.min(Math.max(reach * 1.6, 3), 7),
        d: dotsPath(points.map((p) => [p.x, p.y])),
      }),
      marks,
      bottomAxis(x, bottom, x.ticks(width / 110).filter(Number.isInteger)),
      svg(
        "text",
        { class: "tick middle", x: (left + right) / 2, y: height - 3 },
        "sites, in execution order",
      ),
    );
  });
}
