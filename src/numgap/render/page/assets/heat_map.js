// One statistic, by layer and step.

import { bottomAxis, linearScale, pointing } from "./chart.js";
import { html, svg } from "./dom.js";
import { extent, number, shortened } from "./format.js";
import { grouped } from "./load.js";

const MOST_EVENTS_TOLD = 3;

// From dark blue to yellow: it rises evenly in lightness, and needs no red or green.
const RAMP = [
  [16, 42, 92],
  [70, 92, 130],
  [142, 138, 124],
  [206, 186, 98],
  [254, 232, 66],
];
// A layer that is all zeros is dead, which a small one is not.
const ZERO = [150, 226, 222];

/** @typedef {ReturnType<typeof heatScale>} HeatScale */

/** @param {[number, Curve][]} rows @param {boolean} isRelative To each layer's first value. */
export function heatScale(rows, isRelative) {
  const cells = rows.map(([, curve]) => {
    const first = curve.map(Number).find((value) => value && Number.isFinite(value)) ?? 1;
    return curve.map((value) => (value === null ? null : Number(value) / (isRelative ? first : 1)));
  });
  const values = cells.flat().filter((value) => value !== null);
  const [positive, whole] = [extent(values.filter((value) => value > 0)), extent(values)];
  const isLogarithmic = whole[0] >= 0 && positive[1] > 30 * positive[0];
  const [low, high] = isLogarithmic ? positive : whole;
  const warp = isLogarithmic ? Math.log : Number;
  const scale = linearScale([warp(low), warp(high)], [0, RAMP.length - 1]);
  /** @param {number} value */
  const colourOf = (value) => {
    if (value === 0) return ZERO;
    const at = scale(warp(Math.max(value, low)));
    const stop = Math.min(Math.floor(at), RAMP.length - 2);
    return RAMP[stop].map(
      (level, channel) => level + (RAMP[stop + 1][channel] - level) * (at - stop),
    );
  };
  const [hasZeros, hasOthers] = [
    values.includes(0),
    values.some((value) => value && Number.isFinite(value)),
  ];
  return {
    cells,
    low,
    high,
    isLogarithmic,
    hasZeros,
    hasOthers,
    colourOf,
    unit: isRelative ? "×" : "",
  };
}

/** @param {HeatScale} scale @param {Grid} grid */
export function heatLegend({ cells, low, high, isLogarithmic, hasZeros, hasOthers, unit }, grid) {
  const [ramp, zero] = [html("i", { class: "key ramp" }), html("i", { class: "key zero" })];
  ramp.style.background = `linear-gradient(to right, ${RAMP.map((stop) => `rgb(${stop})`)})`;
  zero.style.background = `rgb(${ZERO})`;
  const range = `${number(low)}${unit} to ${number(high)}${unit}${isLogarithmic ? ", log scale" : ""}`;
  const isBroken = cells.flat().some((value) => value !== null && !Number.isFinite(value));
  return html(
    "div",
    { class: "legend" },
    hasOthers && html("span", {}, ramp, range),
    hasZeros && html("span", {}, zero, "exactly zero"),
    isBroken && html("span", {}, html("i", { class: "key hatched" }), "NaN or infinite"),
    grid.firstNan !== null && html("span", {}, html("i", { class: "key limit" }), "first NaN"),
    grid.events.length > 0 && html("span", {}, html("i", { class: "key event" }), "event"),
  );
}

/**
 * @param {Grid} grid @param {[number, Curve][]} rows @param {HeatScale} scale @param {number} width
 * @param {number} selected A layer. @param {(layer: number) => void} choose
 */
export function drawHeatMap(grid, rows, scale, width, selected, choose) {
  const names = rows.map(([layer]) => layerName(grid, layer));
  const characters = Math.min(extent(names.map(({ length }) => length))[1], Math.floor(width / 18));
  const [left, right, top] = [characters * 6.7 + 12, width - 12, grid.events.length ? 12 : 2];
  const rowHeight = Math.min(Math.max(Math.floor(340 / rows.length), 2), 20);
  const [bottom, columnWidth] = [top + rowHeight * rows.length, (right - left) / grid.spans.length];
  const stride = Math.ceil(13 / rowHeight);
  /** @param {number} layer */
  const rowOf = (layer) => rows.findIndex(([own]) => own === layer);
  const x = linearScale([-0.5, grid.spans.length - 0.5], [left, right]);
  const events = grouped(grid.events, ([step]) =>
    grid.spans.findLastIndex(([first]) => first <= step),
  );
  const tips = pointing(
    (atX, atY) => {
      const [row, column] = [
        Math.max(Math.floor((atY - top) / rowHeight), 0),
        Math.max(Math.floor((atX - left) / columnWidth), 0),
      ];
      return rows[row] && grid.spans[column] ? { row, column } : undefined;
    },
    ({ row, column }) => {
      const value = rows[row][1][column];
      const logged = `${stepsName(grid, column)}: ${value === null ? "not logged" : number(value, 4)}`;
      const told = (events.get(column) ?? []).slice(0, MOST_EVENTS_TOLD).map(eventText);
      return [names[row], logged, ...told].join("\n");
    },
    ({ row }) => choose(rows[row][0]),
  );
  const [nanColumn, nanLayer] = grid.firstNan ?? [];
  const nanRow = rowOf(nanLayer ?? -1);
  return svg(
    "svg",
    {
      width,
      height: bottom + 36,
      class: "clickable",
      role: "img",
      "aria-label": "Heat map",
      ...tips,
    },
    svg("image", {
      class: "cells",
      href: cellsImage(scale),
      x: left,
      y: top,
      width: right - left,
      height: bottom - top,
      preserveAspectRatio: "none",
    }),
    hatching(scale.cells, { x: left, y: top, width: columnWidth, height: rowHeight }),
    names.map(
      (name, row) =>
        row % stride === 0 &&
        svg(
          "text",
          { class: "tick end mono", x: left - 6, y: top + (row + 0.5) * rowHeight + 4 },
          shortened(name, characters),
        ),
    ),
    rowOf(selected) >= 0 &&
      svg("rect", {
        class: "chosen",
        x: left,
        y: top + rowOf(selected) * rowHeight,
        width: right - left,
        height: rowHeight,
      }),
    nanColumn !== undefined &&
      ["halo", "limit"].map((kind) =>
        svg("line", { class: kind, x1: x(nanColumn), x2: x(nanColumn), y1: 0, y2: bottom }),
      ),
    nanColumn !== undefined &&
      nanRow >= 0 &&
      svg("circle", {
        class: "origin",
        cx: x(nanColumn),
        cy: top + (nanRow + 0.5) * rowHeight,
        r: 5,
      }),
    [...events.keys()]
      .filter((column) => column >= 0)
      .map((column) => svg("path", { class: "event", d: `M${x(column)} ${top - 1}l-5 -9h10z` })),
    bottomAxis(x, bottom, x.ticks((right - left) / 70).filter(Number.isInteger), (column) =>
      String(grid.spans[column][0]),
    ),
    svg("text", { class: "tick middle", x: (left + right) / 2, y: bottom + 32 }, "step"),
  );
}

/** @param {Grid["events"][number]} event */
function eventText([step, kind, layer, tensor]) {
  return `▼ ${kind.replace("_", " ")} at step ${step}: ${layer || "(model)"} ${tensor}`;
}

/** @param {Grid} grid @param {number} layer */
export function layerName(grid, layer) {
  return grid.layers[layer] || "(model)";
}

/** @param {Grid} grid @param {number} column */
export function stepsName(grid, column) {
  const [first, last] = grid.spans[column];
  return first === last ? `step ${first}` : `the extreme of steps ${first} to ${last}`;
}

/**
 * Stripes tell what is not finite from any colour, for any eye.
 * @param {HeatScale["cells"]} cells @param {Area} first The top left cell.
 */
function hatching(cells, { x, y, width, height }) {
  const stretches = cells.flatMap((values, row) => {
    const marks = values.map((value) => (value === null || Number.isFinite(value) ? " " : "x"));
    return [...marks.join("").matchAll(/x+/g)].map(({ index, 0: { length } }) => {
      const across = Math.max(length * width, 2);
      return `M${x + index * width} ${y + row * height}h${across}v${height}h${-across}z`;
    });
  });
  const tile = { width: 6, height: 6 };
  return [
    svg(
      "pattern",
      { id: "stripes", patternUnits: "userSpaceOnUse", patternTransform: "rotate(45)", ...tile },
      svg("rect", { class: "broken", ...tile }),
      svg("rect", { class: "stripe", width: 1.5, height: 6 }),
    ),
    svg("path", { class: "hatched", d: stretches.join("") }),
  ];
}

/** One pixel a cell. @param {HeatScale} scale */
function cellsImage({ cells, colourOf }) {
  const canvas = html("canvas", { width: cells[0].length, height: cells.length });
  const pixels = new ImageData(canvas.width, canvas.height);
  cells.flat().forEach((value, index) => {
    if (Number.isFinite(value)) pixels.data.set([...colourOf(Number(value)), 255], 4 * index);
  });
  canvas.getContext("2d")?.putImageData(pixels, 0, 0);
  return canvas.toDataURL();
}
