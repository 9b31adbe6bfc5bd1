import { html } from "./dom.js";
import { NO_SELECTION, navigate, picked, state } from "./state.js";
import { toggleTheme } from "./theme.js";

/** @param {Run[]} runs */
export function keyHelp(runs) {
  const keys = [
    ["/", "search"],
    ["1–9", "views"],
    ...(runs.some(({ findings }) => findings.length) ? [["j k", "findings"]] : []),
    ...(runs.some(({ sites }) => sites.length) ? [["n p", "sites"]] : []),
    ["↑ ↓", "rows"],
    ["t", "theme"],
    ["Esc", "deselect"],
  ];
  return keys.map(([key, what]) =>
    html("span", { class: "wide-only" }, html("kbd", {}, key), ` ${what}`),
  );
}

/**
 * A link that is drawn anew would drop the keyboard's focus.
 * @returns {() => void} Gives it to the link's successor, or else to the view's tab.
 */
export function heldFocus() {
  const held = document.querySelector("a:focus-visible");
  const region = held?.closest("aside, main, header");
  return () => {
    if (!held || held.isConnected) return;
    const twin = [...(region?.querySelectorAll("a") ?? [])].find(
      ({ textContent }) => textContent === held.textContent,
    );
    const next = twin ?? document.querySelector("nav [aria-current=true]");
    if (next instanceof HTMLElement) next.focus({ preventScroll: true });
  };
}

/** @param {KeyboardEvent} event @param {Run} run @param {string[]} views @param {() => void} search */
export function onKey(event, run, views, search) {
  const isTyping = event.target instanceof Element && event.target.matches("input, select");
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  /** @param {string[]} names @param {number} by */
  const step = (names, by) => {
    // The overview shows the first finding before any is selected.
    const shown = (state.view ?? views[0]) === "overview" ? run.findings[0]?.site : undefined;
    const at = names.indexOf(picked(run).site?.name ?? shown ?? "");
    if (names.length) navigate({ site: names[Math.min(Math.max(at + by, 0), names.length - 1)] });
  };
  const [findings, sites] = [
    run.findings.map(({ site }) => site),
    run.sites.map(({ name }) => name),
  ];
  const actions = new Map([
    ["/", search],
    ["j", () => step(findings, 1)],
    ["k", () => step(findings, -1)],
    ["n", () => step(sites, 1)],
    ["p", () => step(sites, -1)],
    ["t", toggleTheme],
    ["Escape", () => navigate(NO_SELECTION)],
  ]);
  for (const [index, view] of views.entries())
    actions.set(String(index + 1), () => navigate({ view }));
  if (actions.has(event.key)) event.preventDefault();
  actions.get(event.key)?.();
}
