// Scales, axes and pointing, for every chart.

import { fill, html, svg } from "./dom.js";
import { number } from "./format.js";
import { keepFresh } from "./refresh.js";

/** @typedef {{ (value: number): number, ticks: (count: number) => number[] }} Scale */

/** @param {[number, number]} domain @param {[number, number]} range @returns {Scale} */
export function linearScale([first, last], [start, end]) {
  /** @param {number} value */
  const scale = (value) =>
    start + (first === last ? 0.5 : (value - first) / (last - first)) * (end - start);
  /** @param {number} count */
  const ticks = (count) => {
    const [low, high] = [Math.min(first, last), Math.max(first, last)];
    const rough = (high - low) / Math.max(count, 1);
    if (!(rough > 0 && rough < Infinity)) return [low];
    const power = 10 ** Math.floor(Math.log10(rough));
    const step = power * ([1, 2, 5].find((factor) => power * factor >= rough * 0.75) ?? 10);
    const length = Math.floor(high / step) - Math.ceil(low / step) + 1;
    return Array.from({ length }, (_, index) => (Math.ceil(low / step) + index) * step);
  };
  return Object.assign(scale, { ticks });
}

/** @param {[number, number]} domain @param {[number, number]} range @returns {Scale} */
export function logScale([low, high], range) {
  const exponents = linearScale([Math.log10(low), Math.log10(high)], range);
  /** @param {number} count */
  const ticks = (count) => {
    const whole = exponents.ticks(count).filter(Number.isInteger);
    return whole.length > 1 ? whole.map((exponent) => 10 ** exponent) : [low, high];
  };
  return Object.assign((/** @type {number} */ value) => exponents(Math.log10(value)), { ticks });
}

/** @param {Scale} x @param {number} y @param {number[]} ticks @param {(tick: number) => string} label */
export function bottomAxis(x, y, ticks, label = toldApart(ticks)) {
  return ticks.flatMap((tick) => [
    svg("line", { class: "axis", x1: x(tick), x2: x(tick), y1: y, y2: y + 4 }),
    svg("text", { class: "tick middle", x: x(tick), y: y + 16 }, label(tick)),
  ]);
}

/**
 * @param {(tick: number) => number} y @param {[number, number]} across @param {number[]} ticks
 * @param {(tick: number) => string} label
 */
export function leftAxis(y, [left, right], ticks, label = toldApart(ticks)) {
  return ticks.flatMap((tick) => [
    svg("line", { class: "rule", x1: left, x2: right, y1: y(tick), y2: y(tick) }),
    svg("text", { class: "tick end", x: left - 6, y: y(tick) + 4 }, label(tick)),
  ]);
}

/** With enough digits that a flat curve's ticks are not rounded. @param {number[]} ticks */
function toldApart(ticks) {
  const slack = Math.abs(ticks[ticks.length - 1] - ticks[0]) / ticks.length / 10 || Infinity;
  /** @param {number} digits */
  const blurs = (digits) =>
    ticks.some((at) => Math.abs(Number(at.toPrecision(digits)) - at) > slack);
  const digits = [3, 4, 5, 6].find((count) => !blurs(count));
  return (/** @type {number} */ tick) => number(tick, digits ?? 7);
}

/** A missing point leaves a gap. @param {([number, number] | null)[]} points */
export function linePath(points) {
  /** @param {[number, number]} point */
  const at = (point) => point.map((value) => value.toFixed(1)).join(" ");
  return points
    .map((point, i) => (point ? `${points[i - 1] ? "L" : "M"}${at(point)}h0` : ""))
    .join("");
}

/** Round line caps make these dots, all in one element. @param {[number, number][]} points */
export function dotsPath(points) {
  return points.map((point) => linePath([point])).join("");
}

/** @param {[string, string][]} entries The class of each swatch, and its text. */
export function legend(entries) {
  const keys = entries.map(([kind, text]) =>
    html("span", {}, html("i", { class: `key ${kind}` }), text),
  );
  return html("div", { class: "legend" }, keys);
}

/**
 * Draws at the container's own width, so that text keeps its size on a phone.
 * @param {(width: number) => import("./dom.js").Child | import("./dom.js").Child[]} draw
 * @returns {Required<View>}
 */
export function fitted(draw) {
  const element = html("div", { class: "chart" });
  let drawnAt = 0;
  const update = () => {
    drawnAt = element.clientWidth;
    if (drawnAt) fill(element, draw(drawnAt));
  };
  keepFresh(element, () => {
    if (element.clientWidth !== drawnAt) update();
  });
  return { element, update };
}

/**
 * Attributes that show a tip for what is under the pointer, and choose it on a click.
 * @template Item
 * @param {(x: number, y: number) => Item | undefined} find @param {(item: Item) => string} describe
 * @param {(item: Item) => void} [choose]
 */
export function pointing(find, describe, choose) {
  /** @param {MouseEvent} event */
  const under = (event) => {
    const area = /** @type {Element} */ (event.currentTarget).getBoundingClientRect();
    return find(event.clientX - area.left, event.clientY - area.top);
  };
  return {
    onpointerleave: hideTip,
    onpointermove(/** @type {MouseEvent} */ event) {
      const item = under(event);
      hideTip();
      if (item !== undefined) showTip(event, describe(item));
    },
    onclick(/** @type {MouseEvent} */ event) {
      const item = under(event);
      if (item !== undefined) choose?.(item);
    },
  };
}

export function hideTip() {
  document.querySelector(".tip")?.remove();
}

/** @param {MouseEvent} event @param {string} text */
function showTip({ clientX, clientY }, text) {
  const tip = document.body.appendChild(html("div", { class: "tip" }, text));
  tip.style.left = `${Math.max(4, Math.min(clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${Math.min(clientY + 14, innerHeight - tip.offsetHeight - 4)}px`;
}

/** @template Item @param {Item[]} items @param {(item: Item) => number} distance */
export function nearest(items, distance) {
  return items.reduce((best, item) => (distance(item) < distance(best) ? item : best), items[0]);
}
