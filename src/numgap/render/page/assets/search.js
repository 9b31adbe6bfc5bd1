// One box that finds modules, sites, operators, lines and layers.

import { textOfLine } from "./code.js";
import { breakable, fill, html } from "./dom.js";
import { counted, moduleName, percent } from "./format.js";
import { byImportance, grouped } from "./load.js";
import { lineKey, navigate, state } from "./state.js";

const [FIRST_OF_A_KIND, MORE_AT_ONCE] = [4, 100];

/** @typedef {{ kind: string, name: string, detail: string, to: State }} Match */
/** @typedef {{ kind: string, shown: number, all: number }} MoreMatches */

/** @param {() => Run} currentRun */
export function searchBox(currentRun) {
  const list = html("div", { class: "matches", id: "matches", role: "listbox", tabindex: -1 });
  // The box keeps the focus, since losing it closes the list.
  list.addEventListener("mousedown", (event) => event.preventDefault());
  /** @type {Map<string, Match[]>} */
  let found = new Map();
  /** How many are listed of each kind that was opened. @type {Map<string, number>} */
  const listed = new Map();
  /** @type {(Match | MoreMatches)[]} */
  let options = [];
  let active = 0;

  function show() {
    options = [...found].flatMap(([kind, own]) => {
      const most = listed.get(kind) ?? FIRST_OF_A_KIND;
      if (own.length <= most + 1) return own;
      return [...own.slice(0, most), { kind, shown: most, all: own.length }];
    });
    const elements = options.map((option, index) =>
      html(
        "div",
        {
          id: `match-${index}`,
          role: "option",
          "aria-selected": index === active,
          onclick: () => choose(option),
        },
        optionText(option),
      ),
    );
    const [isAsked, { scrollTop }] = [input.value.trim() !== "", list];
    fill(
      list,
      elements,
      isAsked && !options.length && html("div", { class: "dim" }, "Nothing matches."),
    );
    list.scrollTop = scrollTop;
    elements[active]?.scrollIntoView({ block: "nearest" });
    input.setAttribute("aria-expanded", String(isAsked));
    input.setAttribute("aria-activedescendant", options.length ? `match-${active}` : "");
  }

  function find() {
    const words = input.value.toLowerCase().split(/\s+/).filter(Boolean);
    /** @param {Match} match */
    const fits = ({ kind, name, detail }) =>
      words.every((word) => `${name} ${kind} ${detail}`.toLowerCase().includes(word));
    const matches = words.length ? searchable(currentRun()).filter(fits) : [];
    // `layer.3` means that layer before `layer.30`.
    /** @param {Match} match */
    const isWhole = ({ name }) =>
      words.some((word) => `.${name.toLowerCase()}.`.includes(`.${word}.`));
    found = grouped(
      [...matches.filter(isWhole), ...matches.filter((m) => !isWhole(m))],
      ({ kind }) => kind,
    );
    listed.clear();
    active = 0;
    show();
  }

  /** @param {Match | MoreMatches} option */
  function choose(option) {
    if ("to" in option) {
      input.blur();
      return navigate(option.to);
    }
    listed.set(option.kind, option.shown + MORE_AT_ONCE);
    active = options.indexOf(option);
    show();
  }

  /** @param {KeyboardEvent} event */
  function onkeydown(event) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step && options.length) {
      event.preventDefault();
      active = (active + step + options.length) % options.length;
      show();
    } else if (event.key === "Enter" && options.length) choose(options[active]);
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

/** @param {Match | MoreMatches} option */
function optionText(option) {
  if ("to" in option) {
    const about = html("span", { class: "dim" }, `${option.kind} ${option.detail}`);
    return [html("span", { class: "path" }, breakable(option.name)), about];
  }
  const { kind, shown, all } = option;
  return [html("span", { class: "more" }, `${shown} of ${counted(all, kind)}. Show more`)];
}

/** @param {Run} run @returns {Match[]} */
function searchable(run) {
  const stays = ["error", "graph", "sites", "source"].includes(state.view ?? "");
  const view = stays ? state.view : run.nodes.length ? "graph" : "sites";
  const paths = run.nodes.map(({ module }) => module.split("."));
  const uses = grouped(
    paths.flatMap((parts) => parts.map((_, depth) => parts.slice(0, depth + 1).join("."))),
    (path) => path,
  );
  // A module of one operator is found as that operator.
  const modules = [...uses].filter(([name, { length }]) => name && length > 1);
  modules.sort(([a], [b]) => a.split(".").length - b.split(".").length);
  return [
    ...modules.map(([name]) => ({
      kind: "module",
      name,
      detail: "",
      to: { view: "graph", module: name },
    })),
    ...byImportance(run).map(({ name, module, kernel, share }) => ({
      kind: "site",
      name: moduleName(module),
      detail: `${name}, ${kernel ? `${kernel}, ` : ""}${percent(share)}`,
      to: { view, site: name, filter: undefined },
    })),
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
