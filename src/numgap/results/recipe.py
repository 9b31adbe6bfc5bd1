"""The changes that repair a model. `recipe_file` stores them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from numgap.errors import InputError

T = TypeVar("T")

Action = Literal[
    "migrate_scales",
    "fit_ranges",
    "fit_weights",
    "correct_bias",
    "set_range",
    "quantize_dynamically",
    "widen_weights",
    "widen_activations",
    "keep_float",
    "keep_fp32",
    "break_fusion",
    "make_contiguous",
    "decompose",
    "undelegate",
    "run_eagerly",
]
# Where each action acts. The docstring of `numgap.passes` names the pass of each group.
REWRITING: tuple[Action, ...] = ("break_fusion", "make_contiguous", "decompose")
REQUANTIZING: tuple[Action, ...] = ("quantize_dynamically", "widen_weights")
FITTING: tuple[Action, ...] = ("migrate_scales", "fit_ranges", "fit_weights", "correct_bias")
QUANTIZING: tuple[Action, ...] = (*FITTING, "set_range", *REQUANTIZING, "keep_float")
WIDENING: tuple[Action, ...] = ("widen_activations",)
"""Only for back ends that mix 8 and 16 bits."""
ON_MODULE: tuple[Action, ...] = ("keep_fp32", "run_eagerly")
LOWERING: tuple[Action, ...] = ("undelegate", "keep_fp32")

LEAVING_SCHEME: tuple[Action, ...] = ("quantize_dynamically", "keep_float")
"""What `--stay-quantized` rules out."""
CARRIED: dict[Action, tuple[str, ...]] = {
    "migrate_scales": ("input", "other", "output"),
    "fit_ranges": ("input", "other", "output"),
    "fit_weights": ("scales", "integers"),
    "correct_bias": ("shift",),
}
"""The tensors that a change may carry."""

Side = Literal["input", "other", "output"]
"""An operator's first operand, its second, or its result."""


@dataclass(frozen=True, order=True)
class Address:
    """An operator, named so that edits elsewhere in the model do not move it."""

    module: str
    op: str
    nth: int = 1
    count: int = 1
    """How many such operators the module has. If that changes, `nth` may mean another one."""

    @property
    def label(self) -> str:
        return self.op if self.count == 1 else f"{self.op} {self.nth}/{self.count}"


@dataclass(frozen=True)
class Change:
    module: str
    action: Action
    ops: tuple[Address, ...] = ()
    """In that module itself. `run_eagerly` has none."""
    tensor: Side | None = None
    percentile: float | None = None
    """With `tensor`, for `set_range`."""
    reason: str = field(default="", compare=False)
    tensors: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """NumPy arrays, by the names in `CARRIED`. A change that has any is for one operator."""


@dataclass(frozen=True)
class Recipe:
    target: str
    changes: tuple[Change, ...] = ()
    quantize: str | None = None
    """A scheme, or `custom` for the user's quantizer."""
    autocast: bool = False
    parameters: int | None = None
    """The number of the model's parameters."""
    hold_out: int | None = None
    """Every sample of this rank is kept from calibration."""
    samples: int | None = None
    """How many it was made with. None stands for the example inputs alone."""
    weights: str | None = None
    """A hash of the weights that its tensors were fitted to."""

    def with_action(self, actions: Collection[str]) -> list[Change]:
        return [change for change in self.changes if change.action in actions]

    def is_held_out(self, number: int) -> bool:
        return self.hold_out is not None and (number + 1) % self.hold_out == 0

    def seen(self, samples: Sequence[T]) -> list[T]:
        return [sample for number, sample in enumerate(samples) if not self.is_held_out(number)]


def carried(changes: Iterable[Change], action: Action) -> dict[Address | None, Mapping[str, Any]]:
    """The tensors of one action, by operator."""
    return {change.ops[0]: change.tensors for change in changes if change.action == action}


def named(address: Address | None) -> str:
    if address is None:
        return "an operator that the quantizer adds"
    return f"{address.label} in {address.module or 'the root module'}"


def misfit(problem: str) -> InputError:
    return InputError(f"The recipe does not fit: {problem}. Run numgap fix again.")


def require_addresses(changes: Iterable[Change], present: Collection[Address]) -> None:
    """Refuse changes to operators that the model does not have, or no longer has as many of."""
    for wanted in (address for change in changes for address in change.ops):
        if wanted in present:
            continue
        place = f"the module {wanted.module}" if wanted.module else "the root module"
        own = [address for address in present if address.module == wanted.module]
        if not own:
            raise misfit(f"it changes {place}, which runs no operator in this model")
        count = max((address.count for address in own if address.op == wanted.op), default=0)
        raise misfit(f"it expects {wanted.count} of {wanted.op} in {place}, which has {count}")
