import { breakable } from "./dom.js";

/** @param {Figure} figure */
export function decibels(figure) {
  const value = Number(figure);
  if (value === Infinity) return "exact";
  return Number.isFinite(value) ? `${value.toFixed(1)} dB` : "not finite";
}

/** An SNR that sorts: NaN is the worst. @param {Figure} figure */
export function comparable(figure) {
  return Number.isNaN(Number(figure)) ? -Infinity : Number(figure);
}

/** @param {Figure} fraction */
export function percent(fraction) {
  return `${(Number(fraction) * 100).toFixed(1)}%`.replace("-0.0%", "0.0%");
}

/** @param {Figure} figure */
export function number(figure, digits = 3) {
  const value = Number(figure);
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "inf");
  if (Number.isInteger(value) && Math.abs(value) < 1e6) return String(value);
  const rounded = Number(value.toPrecision(digits));
  const isPlain = Math.abs(rounded) >= 1e-3 && Math.abs(rounded) < 1e6;
  return isPlain ? String(rounded) : rounded.toExponential().replace("e+", "e");
}

/** @param {number} count */
export function bytes(count) {
  return Math.abs(count) >= 1e6 ? `${number(count / 1e6)} MB` : `${number(count / 1e3)} kB`;
}

/** @param {number} count @param {string} noun */
export function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

/** @param {string} path */
export function moduleName(path) {
  return path || "(root)";
}

/** @param {string} path */
export function moduleLabel(path) {
  return breakable(moduleName(path));
}

/** @param {string} op */
export function operatorName(op) {
  return op.replace(/^aten\./, "");
}

/** Keeps the end, where a path's own name is. @param {string} text @param {number} most */
export function shortened(text, most) {
  if (text.length <= most) return text;
  const end = text.slice(-Math.max(most - 1, 1));
  return `…${end.slice(end.slice(0, end.length / 2).indexOf(".") + 1)}`;
}

/** @param {number[]} values */
export function sum(values) {
  return values.reduce((total, value) => total + value, 0);
}

/** Of the finite values. @param {number[]} values @returns {[number, number]} */
export function extent(values) {
  const finite = values.filter(Number.isFinite);
  const least = finite.reduce((a, b) => Math.min(a, b), finite[0] ?? 0);
  return [least, finite.reduce((a, b) => Math.max(a, b), least)];
}
