"""What a target saw when it ran. Tensors are keyed by the reference graph's operator names."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from numgap.numerics.levels import MATCH_DB
from numgap.results.source.provenance import Operator, SourceLine

if TYPE_CHECKING:
    import torch

    from numgap.ir.raw_trace import Counterpart
    from numgap.results.comparison import Cause


TF32 = "TF32"


@dataclass(frozen=True)
class Kernel:
    """What is known about the code that produced an observed tensor."""

    name: str
    fused: bool = False
    """One kernel stands for several operators."""
    opaque: bool = False
    """It belongs to a closed back end, which does not say what it runs."""
    precision: str | None = None
    """A torch dtype, coarser than the model's, in which it holds inputs, weights or results."""
    weights: str | None = None
    """The format, such as `int4`, to which the target itself has compressed its weights."""
    weight_error: float = 0.0
    """The RMS error that this format can give those weights, as a fraction of their RMS."""
    is_trusted: bool = False
    """No difference here is a fault, since it may have had other inputs than those seen."""
    caveat: str = ""
    """What to say if a trusted kernel's result is far off."""
    sums_widely: bool = False
    """In a low-precision format it rounds the result of each operator, and nothing inside one."""
    inner_error: float = 0.0
    """If it is trusted for rounding at steps that the reference lacks: the RMS error of those, as a
    fraction of the tensors that they round."""
    extra: Operator | None = None
    """An operator that it runs on its way, and the reference does not."""
    operands: str | None = None
    """The format, such as `TF32`, to which it rounds the operands of products."""
    is_portable: bool = False
    """It runs outside every delegate, so keeping it from one cannot change it."""
    leeway: float = 0.0
    """An error below this fraction of its result's RMS is no fault, whatever the noise floor."""
    reads_unrounded: bool = False
    """It is an activation that may get its input as that was before it was rounded and clipped."""
    drops_pairs: bool = False
    """It runs in float, and may have lost the Q/DQ pairs around it."""
    steps: float = 1.0
    """How many times further than exact integer arithmetic its rounded results may be off."""


@dataclass(frozen=True)
class LineFault:
    """A fault that has source lines but no site, such as one that export made."""

    cause: Cause
    module: str
    lines: tuple[SourceLine, ...]
    explanation: str

    @classmethod
    def at(cls, operator: Operator, cause: Cause, explanation: str) -> LineFault:
        return cls(cause, operator.module, tuple(filter(None, [operator.source])), explanation)


@dataclass
class Call:
    """One sample, run once."""

    outputs: list[Any]
    """The flattened outputs of the program as it ships, without probes."""
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    """The inner tensors in the reference's element order. A Q/DQ pair's may be integers."""
    probed_outputs: list[Any] | None = None
    """The outputs of the run that gave the tensors, if they are other ones."""


@dataclass
class Trace:
    calls: list[Call]
    faithful: bool = True
    """The run that gave the inner tensors had the same outputs as the plain one."""
    probe_snr_db: float = math.inf
    """How close those outputs were. A second build may round differently and still be faithful."""
    simulated: bool = False
    kernels: dict[str, Kernel] = field(default_factory=dict)
    range_dims: dict[str, int] = field(default_factory=dict)
    """The dynamic Q/DQ pairs whose qparams the target picks per block of trailing dimensions."""
    unmatched: list[str] = field(default_factory=list)
    """Descriptions of the target's tensors that match nothing in the reference graph."""
    notes: list[str] = field(default_factory=list)
    unwritten_inputs: set[int] = field(default_factory=set)
    """The positions of the caller's inputs that the target is known to leave as they were."""
    hidden_fault: LineFault | None = None
    """What is to blame if the plain run is far worse than the probed one."""
    counterparts: dict[str, Counterpart] = field(default_factory=dict)
    """If the target is a second implementation: where it computes each observed tensor."""
    unchecked: list[str] = field(default_factory=list)
    """What this run could not check. Any entry makes the verdict inconclusive."""
    ranks: int = 1
    """The number of processes that ran the target together."""

    def mark_unrepeatable(self, snr_db: float) -> None:
        """Records that two runs of the plain program were this far apart."""
        self.faithful = False
        text = "The program's outputs differ from run to run without probes"
        if snr_db >= MATCH_DB:
            self.notes.append(f"{text}.")
        else:
            self.unchecked.append(
                f"{text}, and agree to {snr_db:.1f} dB. Look for memory that is read before it is "
                "written, or for random numbers."
            )
