"""What a second implementation showed in one call, under its own names and in its own layouts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

from numgap.results.source.provenance import SourceLine

if TYPE_CHECKING:
    from torch import Tensor

    from numgap.numerics.qparams import QParams

ROWS_INT8, TENSOR_INT8 = "int8 activations per row", "int8 activations per tensor"
ROWS_FLOAT8 = "float8 activations"
BLOCKS_INT8 = "int8 activations in blocks"
"""These are the formats to which a product may round its activations."""


@dataclass(frozen=True, eq=False)
class Rounding:
    """The integer format that a tensor's values have been rounded to."""

    name: str
    """Such as `int8` or `Q4_K`."""
    bits: float
    qparams: QParams | None = None
    """Set if the scales are known and fixed."""
    is_dynamic: bool = False
    """It takes one unsigned range from each tensor."""


@dataclass(eq=False, repr=False)
class RawValue:
    """One tensor of the other side. All but its name and its values is optional."""

    name: str
    tensor: Tensor | None
    """Integers are given dequantized. None if it is known only as a step of the data flow."""
    _: KW_ONLY
    op: str = ""
    """The operator that made it, in the other side's words."""
    inputs: tuple[RawValue, ...] = ()
    module: str = ""
    node: str = ""
    """The name of the graph's node that made it, if that has one of its own."""
    source: SourceLine | None = None
    numbers: tuple[float, ...] = ()
    """The operator's scalar arguments."""
    is_constant: bool = False
    """It is a weight, or depends on no input."""
    only_moves: bool = False
    """It holds the elements of its first input, in another shape, order or float format."""
    precision: str | None = None
    """`float16` or `bfloat16`, if it was computed or stored in that."""
    sums_widely: bool = True
    """Its sums were taken in float32, whatever the precision of its result."""
    rounding: Rounding | None = None
    only_rounds: bool = False
    """It is its first input, rounded."""
    in_float: Callable[..., Tensor] | None = None
    """Its operator without any rounding, as a function of its inputs' tensors."""
    operands: str | None = None
    """The format to which it rounds its activations. For a weight: to which its readers do."""
    is_closed: bool = False
    """A back end made it that does not say what it runs, or in which format."""
    is_joined: bool = False
    """It is its inputs one after another: what the same line gave in successive steps."""
    gradients: tuple[Tensor, ...] = ()
    """After a backward pass: the loss's gradient by this value, if it could be seen. There are
    several if ranks that hold the same value have different ones."""
    first_term: Tensor | None = None
    """If it is the sum of what the ranks hold: the first rank's tensor."""
    stops_gradient: bool = False
    is_untracked: bool = False
    """It comes after such a value, and so autograd does not follow it."""
    backward_source: SourceLine | None = None
    """If a custom Function made it: where that Function's backward ends."""

    def __repr__(self) -> str:
        return f"<RawValue {self.name}>"

    @property
    def is_quantized(self) -> bool:
        """Whether it is computed from a rounded tensor."""
        return not self.only_rounds and any(each.original.rounding for each in self.inputs)

    @property
    def original(self) -> RawValue:
        """The value that it is a rearranged copy of, or itself."""
        value = self
        while value.only_moves and value.inputs:
            value = value.inputs[0]
        return value


@dataclass
class RawTrace:
    """One call of the other side."""

    outputs: list[Any]
    """Its flattened outputs as a user gets them, without probes."""
    values: list[RawValue] = field(default_factory=list)
    """The inner tensors that depend on the inputs, in execution order if that is known."""
    probed_outputs: list[Any] | None = None
    """The outputs of the run that showed the values, if that was another run."""
    output_names: list[str] = field(default_factory=list)
    is_ordered: bool = True
    notes: list[str] = field(default_factory=list)
    departure: str = ""
    """What to say if the outputs of those two runs differ."""
    leaves: list[RawValue] = field(default_factory=list)
    """After a backward pass: its parameters, and the inputs that count, with their gradients."""
    plain_gradients: list[Tensor] = field(default_factory=list)
    """Their gradients as a user gets them, if those come from another run."""
    is_stateless: bool = False
    """It is known to keep nothing between calls."""
    folds_norms: bool = False
    """A layer norm's gain and bias may be part of the linear layers after it."""


@dataclass(frozen=True)
class Counterpart:
    """The part of the other side that stands for one site."""

    steps: tuple[RawValue, ...]
    """Its values in execution order, with the constants that they read. The last is the result."""
    starts: tuple[RawValue, ...] = ()
    """The matched values that it begins from."""
    is_doubtful: bool = False
    """Its result only resembles the site's, so the match holds only if a known mistake gives it."""
    rank_means: Mapping[int, Tensor] = field(default_factory=dict, compare=False)
    """For a gradient on which the ranks disagree: the mean of theirs, by the call's number."""
    first_terms: Mapping[int, Tensor] = field(default_factory=dict, compare=False)
    """For a sum of what the ranks hold: the first rank's term, by the call's number."""

    @property
    def computing(self) -> list[RawValue]:
        return [s for s in self.steps if not (s.is_constant or s.only_moves or s.is_joined)]

    @property
    def weights(self) -> Iterator[RawValue]:
        constants = (s for s in self.steps if s.is_constant and s.tensor is not None)
        return (each for each in constants if each.rounding or not each.inputs)
