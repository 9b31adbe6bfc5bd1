"""What the guard notes during a step. None of it holds a model's tensor."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from types import CodeType, FrameType
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from numgap.numerics.statistics.passes import Pending, finish, ready, start_extremes
from numgap.numerics.statistics.summary import Summary, merged
from numgap.results.source.provenance import SourceLine
from numgap.results.source.stack_frames import is_users_file
from numgap.results.training.rows import role_of
from numgap.training.layers import Layer
from numgap.training.vocabulary import FORWARD

_HUGE, _EDGE, _LARGE = 1e12, 8, 1 << 20
_OWN_FOLDER = str(Path(__file__).parent.parent / "_")[:-1]


class Damage(IntEnum):
    NONE = 0
    MINUS_INF = 1
    """Often meant, as in a mask."""
    INF = 2
    NAN = 3

    @property
    def value_name(self) -> Literal["nan", "inf", "-inf"]:
        return "nan" if self is Damage.NAN else "inf" if self is Damage.INF else "-inf"

    @classmethod
    def of(cls, summary: Summary) -> Damage:
        if -math.inf < summary.min <= summary.max < math.inf or not summary.count:
            return cls.NONE
        if math.isnan(summary.max):
            return cls.NAN
        return cls.INF if summary.max == math.inf else cls.MINUS_INF


class NanOperator(NamedTuple):
    name: str
    source: SourceLine | None
    path: str
    """The path of the module that ran it, below the one that was searched."""
    has_children: bool


@dataclass(eq=False, slots=True)
class ModuleCall:
    layer: Layer
    parent: ModuleCall | None
    site: SourceLine | None
    """The line that called it."""
    previous: ModuleCall | None = None
    """The call that its parent finished before it."""
    last_child: ModuleCall | None = None
    is_compiled: bool = False
    is_closed: bool = False
    """A block whose children are not scanned in this step."""
    versions: list[int] | None = None
    """The versions of its inputs when it began."""
    end_node: int = 0
    """The autograd nodes that it made have lower numbers."""
    operator: NanOperator | None = None
    """Where in its own code the damage arose, if that was found."""

    @classmethod
    def compiled(cls, layer: Layer, parent: ModuleCall | None, place: str) -> ModuleCall:
        file, _, line = place.rpartition(":")
        return cls(layer, parent, SourceLine(file, int(line)) if file else None, is_compiled=True)


@dataclass(eq=False, slots=True)
class GuardEvent:
    call: ModuleCall
    tensor: str
    dtype: torch.dtype
    pending: Pending
    first: GuardEvent | None = None
    """Where the tensor was first noted, if not here."""
    is_sample: bool = False
    """Whether only the edges of a large product were scanned."""

    @property
    def key(self) -> tuple[str, str]:
        return self.call.layer.name, self.tensor

    @property
    def role(self) -> str:
        return role_of(self.tensor)

    @property
    def is_backward(self) -> bool:
        return self.role not in FORWARD

    @property
    def is_final(self) -> bool:
        """Whether it is an output of the model."""
        call = self.call
        is_outermost = call.parent is None and not (call.is_compiled and call.layer.name)
        return is_outermost and self.role == "output"

    @property
    def maker(self) -> ModuleCall | None:
        """The call whose own code computed a forward tensor."""
        return self.call.parent if self.role == "activation" else self.call


class Measure(NamedTuple):
    """A forward tensor whose size is followed from step to step."""

    layer: Layer
    tensor: str
    pending: Pending
    is_input: bool = False
    is_sample: bool = False


def largest_measures(measures: Sequence[Measure]) -> list[tuple[Measure, float]]:
    """Returns each tensor's largest, with its size."""
    largest: dict[tuple[str, str, bool], tuple[Measure, float]] = {}
    for measure, summary in zip(measures, finish([m.pending for m in measures]), strict=True):
        # Large negative values that no product has made are most often a mask.
        has_sign = measure.layer.has_gemms or measure.is_input
        value = max(summary.max, -summary.min) if has_sign else summary.max
        key = measure.layer.name, measure.tensor, measure.is_sample
        if key not in largest or value > largest[key][1]:
            largest[key] = measure, value
    return list(largest.values())


def edges_of_product(values: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a few rows and columns. A bad operand of a product spoils all that it enters."""
    values = values.detach()
    return values[:: max(1, len(values) // _EDGE)], values[:, :_EDGE]


def sampled_extremes(values: Tensor, *, is_finite: bool = False) -> Summary | None:
    """Scans a large product's edges, or only a few rows if it is known to be finite.

    Returns None if it is better scanned whole: if it is small, may overflow in single elements,
    or has an alarming sample.
    """
    is_large = values.numel() > _LARGE // (16 if is_finite else 1) and values.dim() > 1
    if not (is_large and values.is_cpu and values.is_contiguous()) or values.dtype is torch.float16:
        return None
    edges = edges_of_product(values.detach().view(-1, values.shape[-1]))
    sample = merged(finish([start_extremes(edge) for edge in edges[: 2 - is_finite]]))
    return None if is_alarming(sample) else sample


def is_alarming(pending: Pending, *, is_signed: bool = True) -> bool:
    """Returns whether the tensor is known to be damaged, or so large that a product may overflow.

    Unless it is signed, negative values are taken for a mask.
    """
    if (summary := ready(pending)) is None or not summary.count:
        return False
    return not max(summary.max, -summary.min if is_signed else 0) < _HUGE


def call_site(below: CodeType | None = None) -> SourceLine | None:
    """`below` is a function whose callers do not count."""
    return call_site_in(_frames(sys._getframe(1), below))


def call_site_in(frames: Iterable[tuple[str, int, str]]) -> SourceLine | None:
    """Returns the user's innermost line.

    Frames are (file, line, function), innermost first. Wrappers of `__call__` do not count.
    """
    for file, line, function in frames:
        if is_models_file(file) and function != "__call__":
            return SourceLine(file, line)
    return None


@functools.cache
def is_models_file(file: str) -> bool:
    return is_users_file(file) and not file.startswith(_OWN_FOLDER)


def _frames(frame: FrameType | None, below: CodeType | None) -> Iterator[tuple[str, int, str]]:
    while frame is not None and frame.f_code is not below:
        code = frame.f_code
        if is_models_file(code.co_filename):
            yield code.co_filename, frame.f_lineno, code.co_name
        frame = frame.f_back
