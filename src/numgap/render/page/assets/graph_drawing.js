import { svg } from "./dom.js";
import { counted, moduleName, operatorName, shortened } from "./format.js";
import { sitesIn } from "./graph_colours.js";
import { LABEL_LENGTH, layoutOf } from "./graph_layout.js";

/**
 * @typedef {object} Scene
 * @property {Run} run
 * @property {import("./graph_layout.js").Outline[][]} outlines
 * @property {import("./graph_colours.js").Colouring | undefined} colouring
 * @property {(box: Box) => void} activate
 * @property {Map<Box, SVGElement>} drawn Gets each box's element.
 */

/** What is inside an open box. @param {Scene} scene @param {Box} box @returns {SVGElement[]} */
export function drawInside(scene, box) {
  const { outlines, paths, places } = layoutOf(box, scene.outlines);
  return [
    ...outlines.map(drawOutline),
    ...paths.map((points) => svg("path", { class: "edge", d: smoothPath(points) })),
    ...paths.map((points) => svg("path", { class: "arrow", d: arrowPath(points) })),
    ...[...places].map(([child, area]) => drawBox(scene, child, area)),
  ];
}

/** @param {Layout["outlines"][number]} outline */
function drawOutline({ kind, tag, label, ...area }) {
  const [x, y, width] = [area.x + 10, area.y - 6, tag.length * 6.4 + 8];
  return svg(
    "g",
    {},
    svg("title", {}, label),
    svg("rect", { class: `outline ${kind}`, rx: 10, ...area }),
    svg("rect", { class: "tag", x, y, width, height: 12, rx: 6 }),
    svg("text", { class: `tag middle ${kind}`, x: x + width / 2, y: y + 9 }, tag),
  );
}

/** @param {Scene} scene @param {Box} box @param {Area} area */
function drawBox(scene, box, { x, y, width, height }) {
  const { run } = scene;
  const shade = scene.colouring?.shade(box);
  const operator = box.operator === undefined ? undefined : run.nodes[box.operator];
  const isFault = sitesIn(run, box).some((site) => site.isFault);
  const name = box.module === undefined ? box.label : moduleName(box.module);
  const op = operator && (box.module === undefined ? "" : operatorName(operator.op));
  const format = operator && sitesIn(run, box).find((site) => site.format)?.format;
  const kind = [op ?? counted(box.operators.length, "op"), format].filter(Boolean).join(" · ");
  const frame = svg("rect", { class: "frame", width, height, rx: operator ? 6 : 10 });
  if (shade && !box.isOpen) {
    const [colour, part] = [shade.isCool ? "--cool" : "--heat", Math.min(shade.heat, 1) * 100];
    frame.style.fill = `color-mix(in srgb, var(${colour}) ${part}%, var(--card))`;
  }
  const sign = operator ? "" : box.isOpen ? "▾ " : "▸ ";
  const figure = `${isFault ? "fault · " : ""}${shade?.text ?? ""}`.replace(/ · $/, "");
  // Deep in the graph, a module's own name does not say where one is.
  const label = box.isOpen
    ? shortened(name, Math.floor((width - 40) / 7.6) - figure.length)
    : shortened(box.label, LABEL_LENGTH);
  const head = svg(
    "g",
    {
      class: `box ${operator ? "leaf" : box.isOpen ? "open" : "folded"}${isFault ? " faulty" : ""}`,
      role: "button",
      tabindex: 0,
      "aria-label": `${name} ${kind} ${figure}`,
      "aria-expanded": operator ? undefined : String(box.isOpen),
      "data-node": operator?.name,
      onclick: () => scene.activate(box),
      onkeydown(/** @type {KeyboardEvent} */ event) {
        if (event.key !== "Enter" && event.key !== " ") return;
        event.preventDefault();
        scene.activate(box);
      },
    },
    svg("title", {}, name),
    frame,
    // Only the title closes an open box.
    box.isOpen && svg("rect", { class: "handle", width, height: 28, rx: 10 }),
    svg("text", { class: "name", x: 10, y: 19 }, sign + label),
    !box.isOpen &&
      svg(
        "text",
        { class: "kind", x: 10, y: 36 },
        shortened(kind, Math.floor(width / 6.2) - figure.length - 3),
      ),
    svg("text", { class: "figure end", x: width - 10, y: box.isOpen ? 19 : 36 }, figure),
  );
  scene.drawn.set(box, head);
  return svg(
    "g",
    { transform: `translate(${x} ${y})` },
    head,
    box.isOpen && drawInside(scene, box),
  );
}

/** @param {Layout["paths"][number]} points */
function smoothPath([first, ...rest]) {
  const bends = rest.map((point, index) => {
    const next = rest[index + 1];
    if (!next) return `L${point.x} ${point.y}`;
    return `Q${point.x} ${point.y} ${(point.x + next.x) / 2} ${(point.y + next.y) / 2}`;
  });
  return `M${first.x} ${first.y}${bends.join("")}`;
}

/** @param {Layout["paths"][number]} points */
function arrowPath(points) {
  const [from, to] = points.slice(-2);
  const angle = Math.atan2(to.y - from.y, to.x - from.x);
  /** @param {number} turn */
  const barb = (turn) =>
    `${to.x - 7 * Math.cos(angle + turn)} ${to.y - 7 * Math.sin(angle + turn)}`;
  return `M${to.x} ${to.y}L${barb(0.45)}L${barb(-0.45)}Z`;
}
