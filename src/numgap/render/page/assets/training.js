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
import { card, fill, html, svg } from "./dom.js";
import { extent, number } from "./format.js";
import { drawHeatMap, heatLegend, heatScale, layerName, stepsName } from "./heat_map.js";
import { link, navigate, state } from "./state.js";

const MOST_CURVES = 24;

/** @param {Report} report @param {Run} run @param {Grid} grid @returns {View} */
export function trainingView(report, run, grid) {
  const [heatMap, curves] = [heatMapCard(run, grid, false), html("section", { class: "card" })];
  const other = report.runs.find((each) => each !== run);
  const update = () => {
    heatMap.update();
    const { name, layer } = chosenCurve(grid);
    const tensor = name.split(" ")[0];
    const own = grid.series
      .filter(([, rows]) => rows.some(([index]) => index === layer))
      .map(([each]) => each);
    /** @param {string} each */
    const closeness = (each) => +(each === name) + +each.startsWith(`${tensor} `);
    const figures = own
      .sort((a, b) => closeness(b) - closeness(a))
      .slice(0, MOST_CURVES)
      .map((each) => {
        const chart = fitted((width) =>
          drawCurves([grid, ...(other?.grid ? [other.grid] : [])], each, grid.layers[layer], width),
        );
        return html("figure", {}, html("h3", {}, link({ series: each }, {}, each)), chart.element);
      });
    /** @type {[string, string][]} */
    const keys = other
      ? [
          ["curve", run.label],
          ["curve other", other.label],
        ]
      : [];
    const title = html(
      "h2",
      { class: "path" },
      layerName(grid, layer),
      run.isSimulated && " (simulated)",
    );
    fill(curves, title, legend(keys), html("div", { class: "multiples small" }, figures));
  };
  return { element: html("div", { class: "column" }, heatMap.element, curves), update };
}

/** @param {Run} run @param {Grid} grid @param {boolean} isPreview It has no controls. */
export function heatMapCard(run, grid, isPreview) {
  const chart = fitted((width) => {
    const { rows, layer } = chosenCurve(grid);
    const scale = heatScale(rows, state.scale === "relative");
    /** @param {number} index */
    const choose = (index) => navigate({ view: "training", layer: grid.layers[index] });
    return [
      drawHeatMap(grid, rows, scale, width, isPreview ? -1 : layer, choose),
      heatLegend(scale, grid.firstNan !== null),
    ];
  });
  /** @param {string} label @param {StateKey} key @param {string[]} values */
  const menu = (label, key, values, names = values) => {
    /** @param {{ target: HTMLSelectElement }} event */
    const onchange = ({ target }) => navigate({ [key]: values[target.selectedIndex] });
    return html(
      "select",
      { "aria-label": label, onchange },
      names.map((name) => html("option", {}, name)),
    );
  };
  const series = grid.series.map(([name]) => name);
  const menus = [
    menu("Statistic", "series", series),
    menu("Scale", "scale", ["absolute", "relative"], ["as logged", "relative to its first value"]),
    menu(
      "Layer",
      "layer",
      grid.layers,
      grid.layers.map((_, layer) => layerName(grid, layer)),
    ),
  ];
  const update = () => {
    const { name, layer } = chosenCurve(grid);
    [series.indexOf(name), +(state.scale === "relative"), layer].forEach((index, at) => {
      menus[at].selectedIndex = index;
    });
    chart.update();
  };
  const title = `${isPreview ? chosenCurve(grid).name : "Statistics"} by layer and step${run.isSimulated ? " (simulated)" : ""}`;
  return {
    element: card(title, !isPreview && html("div", { class: "toolbar" }, menus), chart.element),
    update,
  };
}

/** @param {Grid} grid */
function chosenCurve(grid) {
  const [leading, first] = grid.leading ?? ["", 0];
  /** @param {string | undefined} wanted */
  const named = (wanted) => grid.series.find(([name]) => name === wanted);
  const [name, rows] = named(state.series) ?? named(leading) ?? grid.series[0];
  const layer = state.layer === undefined ? -1 : grid.layers.indexOf(state.layer);
  return { name, rows, layer: layer < 0 ? first : layer };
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
  const [left, right, top, bottom] = [52, width - 14, 6, 110];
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
