"""The base class of every change to a program, and the checks of its contract."""

from __future__ import annotations

import abc
import enum
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import ClassVar, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from numgap.errors import InputError, summarize
from numgap.ir.graph import as_output
from numgap.ir.inputs import Inputs
from numgap.numerics.closeness import MASK, worst_band_db
from numgap.numerics.metrics import difference, rms

M = TypeVar("M", bound=torch.nn.Module)

# The check is for a wrong pass. A model may magnify the rounding of a right one.
_SAME_DB, _ROUNDING = 40.0, 1e-5


class Contract(enum.Enum):
    """What a pass promises of the float model's tensors."""

    EXACT = "exact"
    """Every tensor keeps its value, up to float rounding."""
    EQUIVALENT = "equivalent up to known scales"
    """The outputs keep their values. Inner tensors are scaled by the pass's `tensors`."""
    APPROXIMATE = "approximate"
    """Values change, and the comparison measures by how much."""


class Pass(abc.ABC, Generic[M]):
    """A change to a module or to its graph. Subclasses define `apply`; callers call the pass.

    The module shares its weights with the user's model, so a pass may replace a weight but must
    never write to one.
    """

    contract: ClassVar[Contract]
    tensors: Mapping[str, Tensor] = MappingProxyType({})
    """The tensors that the pass carries, such as scales, by the path of what they belong to."""

    def requires(self, module: M) -> None:
        """Raises InputError if the pass does not fit the module."""

    @abc.abstractmethod
    def apply(self, module: M) -> M:
        """Returns the changed module, which may be the given one."""

    def __call__(self, module: M, check_on: Sequence[Inputs] = ()) -> M:
        """Applies the pass, and raises InputError if it breaks its contract.

        Each sample in `check_on` costs two calls of the module, which must then have no state.
        """
        self.requires(module)
        weights = [(n, w, w._version) for n, w in module.named_parameters() if not w.is_inference()]
        samples = () if self.contract is Contract.APPROXIMATE else check_on
        expected = [_outputs(module, sample) for sample in samples]
        changed = self.apply(module)
        if written := [name for name, weight, version in weights if weight._version != version]:
            raise self._broken(f"writes to the model's weight {written[0]}")
        if self.contract is Contract.EQUIVALENT:
            usable = [scale.isfinite().all() and scale.all() for scale in self.tensors.values()]
            if not usable or not all(usable):
                raise self._broken("has no scales that can be undone")
        for sample, before in zip(samples, expected, strict=True):
            # A sample on which the unchanged module fails shows nothing about the pass.
            if not isinstance(before, str):
                after = _outputs(changed, sample)
                if isinstance(after, str):
                    raise self._broken(f"makes the model fail with {after}")
                if not _are_same(before, after, sample):
                    raise self._broken("changes the model's outputs")
        return changed

    def _broken(self, breach: str) -> InputError:
        return InputError(
            f"The pass {type(self).__name__} is declared {self.contract.value}, but it {breach}. "
            "Leave that change out, and report it as a bug."
        )


def _outputs(module: torch.nn.Module, sample: Inputs) -> list[Tensor] | str:
    """Returns the module's outputs, or a summary of its error. Random operators repeat."""
    args, kwargs = sample.copy()
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            return list(map(as_output, pytree.tree_leaves(module(*args, **kwargs))))
    except InputError:
        raise
    except Exception as error:
        return summarize(error)


def _are_same(before: list[Tensor], after: list[Tensor], sample: Inputs) -> bool:
    """Of indices and booleans only the shapes count, since rounding may break a tie either way."""
    if [(t.shape, t.dtype) for t in before] != [(t.shape, t.dtype) for t in after]:
        return False
    # An output that cancels, such as a centred mean, is all rounding of larger values.
    leaves = pytree.tree_leaves([before, tuple(sample)])
    floats = (t for t in leaves if isinstance(t, Tensor) and t.is_floating_point())
    noise = _ROUNDING * max([1.0, *(rms(t[t.abs() < -MASK]) for t in floats)])
    return all(
        worst_band_db([(a, b)]) >= _SAME_DB or rms(difference(a, b)) <= noise
        for a, b in zip(before, after, strict=True)
        if a.is_floating_point()
    )
