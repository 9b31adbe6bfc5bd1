// The subject and the verdict, above every view.

import { drawSpans } from "./blocks.js";
import { html } from "./dom.js";
import { link } from "./state.js";

/** @param {Report} report @param {Run} run @param {boolean} isTogether The view is of all runs. */
export function runTitle({ runs }, run, isTogether) {
  /** @param {Run} each @param {number} index */
  const choice = (each, index) =>
    link(
      { run: String(index), ...(isTogether && { view: "overview" }) },
      { "aria-current": each === run && !isTogether },
      each.label,
    );
  return [
    runs.length > 1 && html("span", { class: "choices" }, runs.map(choice)),
    !isTogether && html("span", { class: "subject" }, run.title),
  ];
}

/** @param {Run} run @param {Span[]} headline */
export function verdictParts(run, headline) {
  const [label, ...rest] = drawSpans(run, headline);
  label.classList.add("verdict");
  return [label, " ", ...rest];
}
