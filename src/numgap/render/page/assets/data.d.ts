// The page's data, as the Python modules beside this folder write it.

/** NaN and the infinities are text, which `Number` reads. */
type Figure = number | string;
/** Where a printed text leads. `run` and `line` are indices. */
interface Destination {
  run?: number;
  site?: string;
  line?: number;
}
/** Text, or text with its tones and its link. */
type Span = string | [string, string, Destination | null];

interface TableBlock {
  kind: "table" | "facts";
  columns: { title: string; to: Destination | null; isNumber: boolean; isLowFirst: boolean }[];
  rows: { tones: string; cells: Span[][] }[];
}
type Block = TableBlock | { kind: "text"; spans: Span[] };

interface Finding {
  site: string;
  share: string;
  /** The share as a number. It includes those of the layers that repeat the mistake. */
  fraction: Figure;
  cause: string;
  isUrgent: boolean;
  ops: string[];
  text: Block[];
  evidence: [string, Figure][];
  other: { label: string; lines: number[] } | null;
}

interface Site {
  name: string;
  kind: string;
  stage: string;
  module: string;
  /** The blamed line comes first. */
  lines: number[];
  share: Figure;
  local: Figure;
  total: Figure;
  largest: Figure;
  node?: number;
  members?: number[];
  kernel?: string;
  isFused?: true;
  isFault?: true;
  isBackward?: true;
  format?: string;
  floor?: Figure;
  /** A narrow float format, its headroom and the fraction that underflows. */
  range?: [string, Figure, Figure];
}

interface Operator {
  name: string;
  op: string;
  module: string;
  inputs: number[];
  stack: number[];
  /** The fraction of what it was lowered to that no delegate took. */
  leftOut?: number;
  partition?: number;
  reason?: string;
  time?: number;
}

interface SourceText {
  path: string;
  name: string;
  text: (string | null)[] | null;
  mayDiffer: boolean;
}

interface Histogram {
  low: number;
  high: number;
  isLogarithmic: boolean;
  reference: number[];
  target: number[];
  zeros: [number, number];
  nonfinite: [number, number];
  limits: [string, Figure][];
}

interface Channels {
  dim: number;
  count: number;
  width: number;
  worst: number;
  errors: Figure[];
}

interface Picture {
  shape: number[];
  samples: number;
  histogram: Histogram | null;
  channels: Channels | null;
  /** The sample, the position, and the reference, expected and target values. */
  worst: [number, number[], string, string, string][];
}

type Curve = (Figure | null)[];
interface Grid {
  spans: [number, number][];
  layers: string[];
  series: [string, [number, Curve][]][];
  firstNan: [number, number | null] | null;
  leading: [string, number] | null;
  /** The step, the kind, the layer and the tensor. */
  events: [number, string, string, string][];
}

interface StoredRun {
  label: string;
  title: string;
  headline: Span[];
  summary: Block[];
  findings: Finding[];
  facts: Block[];
  next: string[];
  sites: Site[];
  /** What the reference and the target are called. */
  sides: [string, string];
  isSimulated: boolean;
  margins: { line: number; time: number | null; note: string | null }[];
  sections: { id: string; title: string; blocks: Block[] }[];
  /** The number of changes, the SNR, the added bytes, and whether it was built. */
  tradeOffs: [number, Figure, number | null, boolean][];
  nodes: Operator[];
  partitions: string[];
  moduleTimes: [string, number][];
  timeUnit: string;
  /** A file's index and a line's number. */
  lines: [number, number][];
  files: SourceText[];
}

interface Bulk {
  pictures: [string, Picture][];
  grid: Grid | null;
}

interface Run extends StoredRun {
  pictures: Map<string, Picture>;
  grid: Grid | null;
  sitesByNode: Map<number | undefined, Site[]>;
  sitesByLine: Map<number | undefined, Site[]>;
}

interface Together {
  headline: Span[];
  blocks: Block[];
  /** The layer, and the tensor and statistic, at which two training logs part. */
  parting: [string, string] | null;
}

interface Report<R = Run> {
  runs: R[];
  together: Together | null;
  hasSource: boolean;
  version: string;
}

type StateKey =
  | "view"
  | "run"
  | "site"
  | "node"
  | "line"
  | "module"
  | "colour"
  | "series"
  | "layer"
  | "scale"
  | "filter"
  | "depth"
  | `sort-${string}`;
/** What the URL's fragment holds. */
type State = Partial<Record<StateKey, string | undefined>>;

interface Picked {
  site: Site | undefined;
  node: number | undefined;
  line: number | undefined;
  /** The blamed line, and then its callers. */
  stack: number[];
  /** What a link sets to keep this selection. */
  subject: State;
  module: string | undefined;
}

interface View {
  element: Element;
  /** Follows the state, once the element is on the page. */
  update?: () => void;
}

/** A module, a run of neighbours in a large one, or an operator. */
interface Box {
  label: string;
  module: string | undefined;
  operator: number | undefined;
  operators: number[];
  children: Box[];
  parent: Box | undefined;
  /** Between its children. */
  edges: Map<Box, Set<Box>>;
  isOpen: boolean;
  layout: Layout | undefined;
}

interface Area {
  x: number;
  y: number;
  width: number;
  height: number;
}

interface Layout {
  width: number;
  height: number;
  places: Map<Box, Area>;
  outlines: (Area & { kind: string; tag: string; label: string })[];
  paths: { x: number; y: number }[][];
}

declare const dagre: typeof import("@dagrejs/dagre");
