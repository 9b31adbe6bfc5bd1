import { fitted } from "./chart.js";
import { curvesCard } from "./curves.js";
import { card, fill, html } from "./dom.js";
import { drawHeatMap, heatLegend, heatScale, layerName } from "./heat_map.js";
import { navigate, state } from "./state.js";

/** @param {Report} report @param {Run} run @param {Grid} grid @returns {View} */
export function trainingView(report, run, grid) {
  const [heatMap, curves] = [heatMapCard(run, grid, false), html("div")];
  const runs = [run, ...report.runs.filter((other) => other !== run)];
  const update = () => {
    heatMap.update();
    const { name, layer } = chosenCurve(grid);
    fill(curves, curvesCard(runs, grid.layers[layer], name));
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
      heatLegend(scale, grid),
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
