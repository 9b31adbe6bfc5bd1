import { legend } from "./chart.js";
import { fill, html, svg } from "./dom.js";
import { everyBox, foldGraph, lineage, setOpen } from "./graph_boxes.js";
import { colourings } from "./graph_colours.js";
import { drawInside } from "./graph_drawing.js";
import { layoutOf, outlinesByOperator } from "./graph_layout.js";
import { link, navigate, picked, state } from "./state.js";
import { viewport } from "./viewport.js";

const MOST_OPERATORS_UNFOLDED = 14;

/** @param {Run} run @returns {View} */
export function graphView(run) {
  const { root, leaves } = foldGraph(run);
  const [boxes, choices] = [everyBox(root), colourings(run)];
  const [canvas, controls, keys] = [svg("svg"), html("span", { class: "choices" }), html("div")];
  const port = viewport(canvas);
  /** @type {import("./graph_drawing.js").Scene} */
  const scene = {
    run,
    outlines: outlinesByOperator(run),
    colouring: undefined,
    drawn: new Map(),
    activate,
  };
  /** @type {Box | undefined} */
  let revealed;

  /** @param {Box} box */
  function activate(box) {
    if (box.operator !== undefined) return navigate({ node: run.nodes[box.operator].name });
    const before = scene.drawn.get(box)?.getBoundingClientRect();
    setOpen(box, !box.isOpen);
    draw();
    const element = scene.drawn.get(box);
    if (element && before) port.hold(element, before);
    element?.focus({ preventScroll: true });
  }

  function draw() {
    const { site, node } = picked(run);
    const focused = [...scene.drawn].find(([, element]) => element === document.activeElement)?.[0];
    scene.drawn.clear();
    fill(canvas, drawInside(scene, root));
    port.resize(layoutOf(root, scene.outlines));
    for (const member of site?.members ?? []) visible(leaves[member])?.classList.add("member");
    const selected = node === undefined ? moduleBox() : leaves[node];
    if (selected) visible(selected)?.setAttribute("aria-current", "true");
    if (focused) scene.drawn.get(focused)?.focus({ preventScroll: true });
  }

  /** The box, or the closed one that hides it. @param {Box} box */
  function visible(box) {
    return lineage(box)
      .map((each) => scene.drawn.get(each))
      .findLast(Boolean);
  }

  function moduleBox() {
    const within = ({ module = "" }) => state.module && `${module}.`.startsWith(`${state.module}.`);
    return boxes.find(within);
  }

  function update() {
    scene.colouring = choices.find(({ name }) => name === state.colour) ?? choices[0];
    fill(
      controls,
      choices.map((c) =>
        link({ colour: c.name }, { "aria-current": c === scene.colouring }, c.name),
      ),
    );
    fill(keys, legend(graphKeys(scene)));
    const leading = run.sites.find((site) => site.name === run.findings[0]?.site)?.node;
    const node = picked(run).node ?? (revealed || moduleBox() ? undefined : leading);
    const wanted = (node === undefined ? moduleBox() : leaves[node]) ?? revealed ?? root;
    const [isNew, isFirst] = [wanted !== revealed, !revealed];
    if (isNew) for (const outer of lineage(wanted)) setOpen(outer, true);
    revealed = wanted;
    draw();
    if (isNew) port.reveal(scene.drawn.get(wanted), isFirst);
  }

  /** @param {string} label @param {string} text @param {() => void} onclick */
  const button = (label, text, onclick) =>
    html(
      "button",
      { type: "button", class: "button", "aria-label": label, title: label, onclick },
      text,
    );
  const foldAll = () => {
    for (const box of boxes.slice(1)) setOpen(box, false);
    draw();
  };
  if (leaves.length <= MOST_OPERATORS_UNFOLDED) for (const box of boxes) setOpen(box, true);
  const toolbar = html(
    "div",
    { class: "toolbar" },
    choices.length > 0 && [html("span", { class: "dim wide-only" }, "Colour by"), controls],
    html("span", { class: "spacer" }),
    button("Zoom out", "−", () => port.zoom(0.8)),
    button("Zoom in", "+", () => port.zoom(1.25)),
    button("Fit the graph", "Fit", port.fit),
    button("Fold every module", "Fold", foldAll),
  );
  return {
    element: html("section", { class: "card filling graph" }, toolbar, port.element, keys),
    update,
  };
}

/** @param {import("./graph_drawing.js").Scene} scene @returns {[string, string][]} */
function graphKeys({ colouring, outlines }) {
  const kinds = new Set(outlines.flat().map(({ kind }) => kind));
  /** @type {[string, string][]} */
  const keys = colouring ? [[`ramp ${colouring.name}`, colouring.legend]] : [];
  if (kinds.has("partition")) keys.push(["outline partition", "partition"]);
  if (kinds.has("kernel")) keys.push(["outline kernel", "fused kernel"]);
  return keys;
}
