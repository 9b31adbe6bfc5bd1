// One box that finds modules, sites, operators, lines and layers.

import { textOfLine } from "./code.js";
import { fill, html } from "./dom.js";
import { moduleName, percent } from "./format.js";
import { byImportance } from "./load.js";
import { lineKey, navigate, state } from "./state.js";

const MOST_MATCHES = 12;

/** @typedef {{ kind: string, name: string, detail: string, to: State }} Match */

/** @param {() => Run} currentRun */
export function searchBox(currentRun) {
  const list = html("div", { class: "matches", id: "matches", role: "listbox" });
  /** @type {Match[]} */
  let matches = [];
  let active = 0;

  function show() {
    const options = matches.map((match, index) =>
      html(
        "div",
        // Before the box loses the focus, which closes the list.
        {
          id: `match-${index}`,
          role: "option",
          "aria-selected": index === active,
          onmousedown: () => go(match),
        },
        html("span", { class: "path" }, match.name),
        html("span", { class: "dim" }, `${match.kind} ${match.detail}`),
      ),
    );
    const isAsked = input.value.trim() !== "";
    fill(
      list,
      options,
      isAsked && !matches.length && html("div", { class: "dim" }, "Nothing matches."),
    );
    input.setAttribute("aria-expanded", String(isAsked));
    input.setAttribute("aria-activedescendant", matches.length ? `match-${active}` : "");
  }

  function find() {
    const words = input.value.toLowerCase().split(/\s+/).filter(Boolean);
    /** @param {Match} match */
    const fits = ({ kind, name, detail }) =>
      words.every((word) => `${name} ${kind} ${detail}`.toLowerCase().includes(word));
    [matches, active] = [
      words.length ? searchable(currentRun()).filter(fits).slice(0, MOST_MATCHES) : [],
      0,
    ];
    show();
  }

  /** @param {Match} match */
  function go(match) {
    input.blur();
    navigate(match.to);
  }

  /** @param {KeyboardEvent} event */
  function onkeydown(event) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step && matches.length) {
      event.preventDefault();
      active = (active + step + matches.length) % matches.length;
      show();
    } else if (event.key === "Enter" && matches.length) go(matches[active]);
    else if (event.key === "Escape") input.blur();
  }

  const onblur = () => {
    input.value = "";
    find();
  };
  const roles = {
    role: "combobox",
    "aria-label": "Search",
    "aria-controls": "matches",
    "aria-expanded": "false",
  };
  const input = html("input", {
    type: "search",
    placeholder: "Search  /",
    ...roles,
    oninput: find,
    onkeydown,
    onblur,
  });
  return { element: html("div", { class: "search" }, input, list), focus: () => input.focus() };
}

/** @param {Run} run @returns {Match[]} */
function searchable(run) {
  const stays = ["error", "graph", "sites", "source"].includes(state.view ?? "");
  const view = stays ? state.view : run.nodes.length ? "graph" : "sites";
  const paths = run.nodes.map(({ module }) => module.split("."));
  const modules = new Set(
    paths.flatMap((parts) => parts.map((_, depth) => parts.slice(0, depth + 1).join("."))),
  );
  return [
    ...byImportance(run).map(({ name, module, kernel, share }) => ({
      kind: "site",
      name: moduleName(module),
      detail: `${name}, ${kernel ? `${kernel}, ` : ""}${percent(share)}`,
      to: { view, site: name },
    })),
    ...[...modules]
      .filter(Boolean)
      .map((name) => ({ kind: "module", name, detail: "", to: { view: "graph", module: name } })),
    ...run.nodes.map(({ name, module, op }) => ({
      kind: "operator",
      name: moduleName(module),
      detail: `${name}, ${op}`,
      to: { view: "graph", node: name },
    })),
    ...run.lines.map((_, line) => ({
      kind: "line",
      name: lineKey(run, line),
      detail: textOfLine(run, line),
      to: { view: "source", line: lineKey(run, line) },
    })),
    ...(run.grid?.layers ?? []).map((name) => ({
      kind: "layer",
      name,
      detail: "",
      to: { view: "training", layer: name },
    })),
  ];
}
