// The verdict and the next command, above every view.

import { drawSpans } from "./blocks.js";
import { html } from "./dom.js";
import { link } from "./state.js";

/** @param {Report} report @param {Run} run */
export function runTitle({ runs }, run) {
  /** @param {Run} each @param {number} index */
  const choice = (each, index) =>
    link({ run: String(index) }, { "aria-current": each === run }, each.label);
  return [
    runs.length > 1 && html("span", { class: "choices" }, runs.map(choice)),
    html("span", { class: "subject" }, run.title),
  ];
}

/** @param {Run} run */
export function verdictParts(run) {
  const [label, ...rest] = drawSpans(run, run.headline);
  if (label instanceof Element) label.classList.add("verdict");
  return [
    html("h1", {}, label, " ", html("span", {}, rest)),
    html("div", { class: "next" }, run.next.map(commandLine)),
  ];
}

export function toggleTheme() {
  const { style } = document.documentElement;
  const isDark = style.colorScheme
    ? style.colorScheme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
}

/** @param {string} command */
function commandLine(command) {
  const code = html("code", {}, command);
  const onclick = async () => {
    try {
      await navigator.clipboard.writeText(command);
      button.textContent = "Copied";
    } catch {
      getSelection()?.selectAllChildren(code);
    }
  };
  const button = html("button", { type: "button", class: "button", onclick }, "Copy");
  return html("div", {}, html("span", { class: "dim" }, "next"), code, button);
}
