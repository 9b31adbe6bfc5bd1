// One layer's statistics over the steps.

import {
  bottomAxis,
  dotsPath,
  fitted,
  leftAxis,
  legend,
  linearScale,
  linePath,
  logScale,
  nearest,
  pointing,
} from "./chart.js";
import { card, html, svg } from "./dom.js";
import { extent, number } from "./format.js";
import { stepsName } from "./heat_map.js";
import { link } from "./state.js";

const MOST_CURVES = 24;

/** @param {Run[]} runs @param {string} layer @param {string} leading The series to begin with. */
export function curvesCard(runs, layer, leading) {
  const grids = runs.flatMap(({ grid }) => grid ?? []);
  const own = grids[0].series
    .filter(([, rows]) => rows.some(([index]) => grids[0].layers[index] === layer))
    .map(([name]) => name);
  /** @param {string} name */
  const closeness = (name) => +(name === leading) + +name.startsWith(`${leading.split(" ")[0]} `);
  const figures = own
    .sort((a, b) => closeness(b) - closeness(a))
    .slice(0, MOST_CURVES)
    .map((series) =>
      html(
        "figure",
        {},
        html("h3", {}, link({ view: "training", series, layer }, {}, series)),
        fitted((width) => drawCurves(grids, series, layer, width)).element,
      ),
    );
  /** @type {[string, string][]} */
  const keys =
    runs.length > 1 ? runs.map((run, i) => [i ? "curve other" : "curve", run.label]) : [];
  const broken = runs.filter(({ grid }) => grid && isBrokenAt(grid, layer)).map((run) => run.label);
  const whose = runs.length > 1 ? ` in ${broken.join(" and ")}` : "";
  if (broken.length) keys.push(["dot broken", `NaN or infinite${whose}`]);
  if (grids[0].firstNan) keys.push(["limit", `first NaN${whose && ` in ${runs[0].label}`}`]);
  const title = `${layer || "(model)"}${runs[0].isSimulated ? " (simulated)" : ""}`;
  return card(title, legend(keys), html("div", { class: "multiples small" }, figures));
}

/** @param {Grid} grid @param {string} layer */
function isBrokenAt({ series, layers }, layer) {
  const rows = series.flatMap(([, own]) => own.filter(([index]) => layers[index] === layer));
  return rows.some(([, curve]) => curve.some((value) => !Number.isFinite(Number(value))));
}

/** @param {Grid[]} grids @param {string} name @param {string} layer @param {number} width */
function drawCurves(grids, name, layer, width) {
  const curves = grids.map((grid) => {
    const rows = grid.series.find(([each]) => each === name)?.[1] ?? [];
    const curve = rows.find(([index]) => grid.layers[index] === layer)?.[1] ?? [];
    return curve.flatMap((value, column) =>
      value === null ? [] : [{ column, step: grid.spans[column][0], value: Number(value) }],
    );
  });
  const [left, right, top, bottom] = [60, width - 14, 6, 110];
  const [low, high] = extent(curves.flat().map(({ value }) => value));
  const y = (low > 0 && high > 30 * low ? logScale : linearScale)(
    [low, high],
    [bottom - 4, top + 12],
  );
  const x = linearScale(extent(grids.flatMap(({ spans }) => spans.map(([first]) => first))), [
    left + 4,
    right,
  ]);
  const nanStep = grids[0].firstNan && grids[0].spans[grids[0].firstNan[0]][0];
  const tips = pointing(
    (at) => nearest(curves[0], ({ step }) => Math.abs(x(step) - at)),
    ({ column, value }) => `${stepsName(grids[0], column)}: ${number(value, 4)}`,
  );
  const drawn = curves.flatMap((points, index) => {
    const broken = points.filter(({ value }) => !Number.isFinite(value));
    const line = linePath(
      points.map(({ step, value }) => (Number.isFinite(value) ? [x(step), y(value)] : null)),
    );
    return [
      svg("path", { class: index ? "curve other" : "curve", d: line }),
      svg("path", {
        class: "dots broken",
        "stroke-width": 5,
        d: dotsPath(broken.map(({ step }) => [x(step), top])),
      }),
    ];
  });
  return svg(
    "svg",
    { width, height: bottom + 20, role: "img", "aria-label": name, ...tips },
    leftAxis(y, [left, right], y.ticks(3)),
    nanStep !== null &&
      svg("line", { class: "limit", x1: x(nanStep), x2: x(nanStep), y1: 0, y2: bottom }),
    drawn,
    bottomAxis(x, bottom, x.ticks(width / 80).filter(Number.isInteger)),
  );
}
