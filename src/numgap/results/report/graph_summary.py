"""What a report shows of a run beside its result: the graph, the source and the next commands."""

from __future__ import annotations

from dataclasses import dataclass, field

from numgap.results.delegation import Delegation
from numgap.results.source.provenance import SourceLine


@dataclass
class SummaryNode:
    """An operator that the user wrote. It includes the Q/DQ pairs of its weight and result."""

    name: str
    op: str
    module: str
    inputs: list[str]
    stack: list[SourceLine]
    """The frames outside torch, innermost first."""
    origin: str = ""
    """The name that its parts have in common after lowering."""


@dataclass(frozen=True)
class Limits:
    """The values that an integer format holds at a site."""

    format: str
    low: float
    high: float
    varies: bool
    """Each channel or call has a range of its own, and this one spans them all."""


@dataclass
class Placement:
    node: str
    """The operator that is blamed for the site's error."""
    fused: bool = False
    limits: Limits | None = None


@dataclass
class SourceFile:
    lines: list[str | None]
    """None for those outside the functions that ran."""
    may_differ: bool = False
    """It was changed after the line numbers were recorded."""


@dataclass
class GraphSummary:
    nodes: list[SummaryNode] = field(default_factory=list)
    """In execution order."""
    placements: dict[str, Placement] = field(default_factory=dict)
    """The keys are the sites' names."""
    sources: dict[str, SourceFile] = field(default_factory=dict)
    delegation: Delegation | None = None
    lowered_origins: list[str | None] = field(default_factory=list)
    """The origin of each node of the delegation."""
    min_snr: float | None = None
    next_commands: list[str] = field(default_factory=list)
    data_names: list[str] = field(default_factory=list)
    """The data's files and folders that the result mentions."""
    has_source: bool = True
    """False if the run was stored with `--no-source`: without source, folders and tensors."""
