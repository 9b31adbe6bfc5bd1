"""The result of a comparison."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from numgap.errors import InputError, require
from numgap.numerics.metrics import ErrorMetrics, OutputMetrics
from numgap.results.base import Displayed, Document
from numgap.results.baseline import Baseline
from numgap.results.report.graph_summary import GraphSummary
from numgap.results.source.provenance import Operator, SourceLine
from numgap.results.verdict import Verdict, objections
from numgap.results.workload import DataSummary, DecodeStep, ScoredCall, TaskDamage

if TYPE_CHECKING:
    import pandas
    import torch

FORMAT = 1
RECORDED = "recorded"
"""The target of a comparison that was made from a runtime's own log."""
IN_FLOAT32 = "eager"
"""The target whose reference is in float64."""

StageName = Literal["exported", "quantized", "converted", "optimized", "target"]
Direction = Literal["forward", "backward"]
SiteKind = Literal["kernel", "weight", "activation", "state", "input", "output", "export"]
Cause = Literal[
    "overflow",
    "underflow",
    "clipping",
    "outliers",
    "unequal_channels",
    "weight_rounding",
    "rounding",
    "conversion",
    "kernel",
    "fusion",
    "layout",
    "state",
    "frozen_branch",
    "ties",
    "weights",
    "gradient",
    "reduction",
    "nonfinite",
    "unknown",
]


@dataclass(frozen=True)
class RangeUse:
    """Where a site's correct results lie in the range of its low-precision format."""

    format: str
    max_abs: float
    headroom: float
    """The format's largest value over `max_abs`. Below 1, the site overflows."""
    underflow: float
    """The fraction of the nonzero results that are too small, and have become zero."""
    subnormal: float
    """The fraction that keeps fewer digits than the format has."""


@dataclass
class Site:
    """The operators between observed tensors, or one Q/DQ pair, with the error that they add."""

    name: str
    kind: SiteKind
    stage: StageName
    module: str
    ops: list[str]
    lines: list[SourceLine]
    operators: list[Operator]
    kernel: str | None
    local: ErrorMetrics
    """The error against the same operators, run in PyTorch on the target's own inputs."""
    accumulated: ErrorMetrics
    """The error against the float model."""
    noise_floor: float
    """The RMS error of a correct kernel; for a quantized tensor, its scale."""
    fault: bool
    share: float = 0.0
    range: RangeUse | None = None
    quantized_nodes: list[str] = field(default_factory=list)
    """In a given file: the nodes for whose sake this is rounded."""
    direction: Direction = "forward"


@dataclass(frozen=True)
class OtherPlace:
    """Where a second implementation computes a finding's site."""

    module: str
    lines: list[SourceLine]
    names: list[str]
    """Its own names of the operators, nodes or arrays. The likeliest comes first, as in `lines`."""


@dataclass(frozen=True)
class Repeat:
    site: str
    module: str


@dataclass(frozen=True)
class Coverage:
    """How much of the model was matched to a second implementation."""

    layers: int
    """The layers with a weight matrix whose error could be told from that of all others."""
    all_layers: int
    tensors: int


@dataclass
class Finding:
    site: str
    module: str
    lines: list[SourceLine]
    ops: list[str]
    stage: StageName
    cause: Cause
    fault: bool
    share: float
    explanation: str
    evidence: dict[str, float]
    verified: bool = False
    """Undoing this site made the output better."""
    replayed_snr_db: float | None = None
    """Simulated: the output's SNR with this finding and those before it undone."""
    other: OtherPlace | None = None
    repeats: list[Repeat] = field(default_factory=list)
    """The later sites with the same mistake. `share` includes theirs."""
    direction: Direction = "forward"
    """The pass that its site lies in."""

    @property
    def is_urgent(self) -> bool:
        """Whether it fails a run whatever the bar: it is a fault, an overflow or a new NaN."""
        return self.fault or self.cause == "overflow" or "nonfinite" in self.evidence


@dataclass(frozen=True)
class Gradient:
    """How far one parameter's gradient is from the reference's, over all samples."""

    name: str
    """Its path in `named_parameters()`, or `input N`."""
    snr_db: float
    cosine: float
    norm: float
    target_norm: float
    max_abs: float
    """The largest error."""
    reference_nonfinite: int
    target_nonfinite: int
    vanishes: bool = False
    """It is zero but for rounding, so its figures are against the values that cancel in it."""


@dataclass
class Stage:
    name: StageName
    snr_db: float
    """The SNR of this stage's output against that of the stage before."""
    verdict: Verdict


@dataclass
class Attribution:
    """How the output error was divided among the sites."""

    method: Literal["none", "gradient", "intervention", "alone"]
    points: int = 0
    unexplained: float = 0.0
    """One minus the sum of the shares."""
    of: Literal["output", "metric"] = "output"


@dataclass(frozen=True)
class SiteStatistic:
    """What a feature of `watch` made of a site's tensor. None where it gave no value."""

    site: str
    module: str
    sample: int
    tensor: str
    stat: str
    reference: float | None
    target: float | None


class SiteTensors(NamedTuple):
    reference: torch.Tensor
    """The float model's value."""
    expected: torch.Tensor
    """What the site should have made of the target's own inputs."""
    target: torch.Tensor
    """What it did make of them."""


@dataclass
class Comparison(Document, Displayed):
    format: int
    model: str
    target: str
    quantize: str | None
    verdict: Verdict
    snr_db: float
    faithful: bool
    simulated: bool
    samples: int
    metric: float | None
    findings: list[Finding]
    stages: list[Stage]
    attribution: Attribution
    outputs: list[OutputMetrics]
    sites: list[Site]
    unmatched: list[str]
    notes: list[str]
    cached: bool
    versions: dict[str, str]
    probe_snr_db: float = math.inf
    """The SNR of the probed run's outputs against the plain run's."""
    statistics: list[SiteStatistic] = field(default_factory=list)
    baseline: Baseline | None = None
    task: TaskDamage | None = None
    steps: list[DecodeStep] = field(default_factory=list)
    data: DataSummary | None = None
    unchecked: list[str] = field(default_factory=list)
    """What could not be checked, and how to get it checked."""
    prequantized: bool = False
    """The model was quantized before numgap got it, so the reference lacks the float weights."""
    against: str | None = None
    """The second implementation, if the model was compared with one."""
    matched: Coverage | None = None
    nodes_to_exclude: list[str] = field(default_factory=list)
    """For a quantized ONNX file: what to pass to its quantizer under this name."""
    gradients: list[Gradient] = field(default_factory=list)
    """Empty unless a backward pass was compared."""
    _tensors: Mapping[tuple[str, int], SiteTensors] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )
    _scored_calls: Sequence[ScoredCall] = field(default=(), init=False, repr=False, compare=False)
    _is_follower: bool = field(default=False, init=False, repr=False, compare=False)
    """All ranks of a parallel model have this result, and only the first stores it."""
    _outline: GraphSummary | None = field(default=None, init=False, repr=False, compare=False)

    def __repr__(self) -> str:
        return (
            f"<Comparison on {self.target}: {self.verdict}, {self.snr_db:.1f} dB, "
            f"{len(self.findings)} findings, {len(self.sites)} sites>"
        )

    def passes(self, min_snr: float | None = None) -> bool:
        """Returns whether `numgap compare` would exit with 0, given `--min-snr`."""
        return not objections(self, min_snr)

    def tensors(self, site: Site | Finding | str, sample: int = 0) -> SiteTensors:
        """Returns a site's tensors for one sample."""
        name = site if isinstance(site, str) else site.name if isinstance(site, Site) else site.site
        if (name, sample) in self._tensors:
            return self._tensors[name, sample]
        if self._outline is not None and not self._outline.has_source:
            raise InputError("The run was stored with --no-source, so it has no tensors.")
        held = sorted(index for key, index in self._tensors if key == name)
        if not held:
            raise InputError(f"There is no site named {name!r}. The names are in `sites`.")
        raise InputError(f"The site {name!r} has tensors for the samples {held}, not for {sample}.")

    def to_dataframe(self) -> pandas.DataFrame:
        """Returns a table with one row for each site, in execution order."""
        require("pandas", extra="pandas", purpose="to_dataframe()")
        import pandas

        causes = {finding.site: finding.cause for finding in self.findings}
        causes |= {each.site: f.cause for f in self.findings for each in f.repeats}
        return pandas.DataFrame([_row(site, causes.get(site.name)) for site in self.sites])


def _row(site: Site, cause: Cause | None) -> dict[str, Any]:
    errors = {"local": site.local, "accumulated": site.accumulated}
    return {
        "site": site.name,
        "kind": site.kind,
        "stage": site.stage,
        "direction": site.direction,
        "module": site.module,
        "ops": ", ".join(site.ops),
        "lines": ", ".join(f"{source.file}:{source.line}" for source in site.lines),
        "kernel": site.kernel,
        "share": site.share,
        "fault": site.fault,
        "cause": cause,
        "noise_floor": site.noise_floor,
        "headroom": site.range.headroom if site.range else None,
        "underflow": site.range.underflow if site.range else None,
        **{
            f"{scope}_{name}": value
            for scope, metrics in errors.items()
            for name, value in dataclasses.asdict(metrics).items()
        },
    }
