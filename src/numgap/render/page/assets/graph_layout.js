// Lays out one open box at a time, with its open children as large nodes.

export const LABEL_LENGTH = 30;
const [TITLE_HEIGHT, PADDING, CHARACTER_WIDTH] = [28, 14, 7.6];

/** @typedef {{ kind: string, key: string, tag: string, label: string }} Outline */

/** The partitions and fused kernels that hold each operator, outermost first. @param {Run} run */
export function outlinesByOperator(run) {
  /** @type {Outline[][]} */
  const outlines = run.nodes.map(({ partition }) =>
    partition === undefined
      ? []
      : [
          {
            kind: "partition",
            key: `p${partition}`,
            tag: `partition ${partition}`,
            label: run.partitions[partition],
          },
        ],
  );
  run.sites.forEach((site, index) => {
    const outline = { kind: "kernel", key: `k${index}`, tag: "fused", label: site.kernel ?? "" };
    for (const member of (site.isFused && site.members) || []) {
      if (outlines[member].at(-1)?.kind !== "kernel") outlines[member].push(outline);
    }
  });
  return outlines;
}

/** @param {Box} box @param {Outline[][]} outlines @returns {Layout} */
export function layoutOf(box, outlines) {
  if (!box.layout) {
    try {
      box.layout = arranged(box, outlines, true);
    } catch {
      // dagre gives up on a few graphs with clusters.
      box.layout = arranged(box, outlines, false);
    }
  }
  return box.layout;
}

/** @param {Box} box @param {Outline[][]} outlines @param {boolean} hasOutlines */
function arranged(box, outlines, hasOutlines) {
  const graph = new dagre.graphlib.Graph({ compound: true });
  const ids = new Map(box.children.map((child, index) => [child, `b${index}`]));
  const drawnOutside = box.parent ? sharedOutlines(box, outlines) : [];
  /** @type {Map<string, Outline>} */
  const clusters = new Map();
  for (const [child, id] of ids) {
    graph.setNode(id, sizeOf(child, outlines));
    const own = hasOutlines ? sharedOutlines(child, outlines) : [];
    let [outer, path] = ["", ""];
    for (const outline of own.filter(
      ({ key }) => !drawnOutside.some((drawn) => drawn.key === key),
    )) {
      path += outline.key;
      clusters.set(path, outline);
      graph.setNode(path, { width: 0, height: 0 });
      if (outer) graph.setParent(path, outer);
      outer = path;
    }
    if (outer) graph.setParent(id, outer);
  }
  for (const [from, sinks] of box.edges) {
    for (const to of sinks) graph.setEdge(String(ids.get(from)), String(ids.get(to)), {});
  }
  graph.setGraph({ nodesep: 22, edgesep: 14, ranksep: clusters.size ? 18 : 24 });
  dagre.layout(graph);

  const top = PADDING + (box.parent ? TITLE_HEIGHT : 0);
  const inner = { width: graph.graph().width ?? 0, height: graph.graph().height ?? 0 };
  const width = Math.max(inner.width + 2 * PADDING, labelWidth(box.module ?? box.label) + 160);
  const left = (width - inner.width) / 2;
  /** @param {string} id @returns {Area} */
  const areaOf = (id) => {
    const { x = 0, y = 0, width, height } = graph.node(id);
    return { x: left + x - width / 2, y: top + y - height / 2, width, height };
  };
  /** @param {{ x: number, y: number }} point */
  const moved = ({ x, y }) => ({ x: left + x, y: top + y });
  return {
    width,
    height: top + inner.height + PADDING,
    places: new Map([...ids].map(([child, id]) => [child, areaOf(id)])),
    outlines: [...clusters].map(([id, { kind, tag, label }]) => ({
      ...areaOf(id),
      kind,
      tag,
      label,
    })),
    paths: graph.edges().map((edge) => (graph.edge(edge).points ?? []).map(moved)),
  };
}

/** @param {Box} box @param {Outline[][]} outlines */
function sizeOf(box, outlines) {
  if (!box.isOpen) return { width: Math.max(labelWidth(box.label) + 40, 176), height: 44 };
  const { width, height } = layoutOf(box, outlines);
  return { width, height };
}

/** @param {string} label */
function labelWidth(label) {
  return Math.min(label.length, LABEL_LENGTH) * CHARACTER_WIDTH;
}

/** Those that hold all of the box. @param {Box} box @param {Outline[][]} outlines */
function sharedOutlines({ operators }, outlines) {
  return outlines[operators[0]].filter(({ key }) =>
    operators.every((operator) => outlines[operator].some((other) => other.key === key)),
  );
}
