"""The class that features derive from."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, get_args

from numgap.training.vocabulary import TENSORS

if TYPE_CHECKING:
    from torch import Tensor

    from numgap.storage.yaml_document import Word
    from numgap.training.config.schedule import Schedule
    from numgap.training.plan import LayerPlan

Pooling = Literal["mean", "sum", "min", "max"]
POOLINGS = get_args(Pooling)
_definitions = itertools.count(1)


@dataclass(frozen=True)
class FeatureContext:
    """Which tensor a feature has been given."""

    step: int
    layer: str
    tensor: str
    """`activation`, `weight`, `output`, `gradient`, `dgrad` or `wgrad`."""
    gemm: str | None = None
    """For `modify`: `fprop`, `dgrad` or `wgrad`."""
    _plan: LayerPlan = field(default=None, repr=False, compare=False)  # type: ignore[assignment]


class Feature:
    """Inspects tensors, modifies them, or both.

    The class's name is its key in a config, and its annotated attributes are its parameters
    there. Each tensor of each layer gets an instance of its own, and so does each GEMM that it
    is modified for.
    """

    pooling: ClassVar[Mapping[str, Pooling]] = {}
    """How each statistic pools over micro-batches and ranks; by default, a mean by size."""

    _tensors: ClassVar[tuple[str, ...]] = TENSORS
    _is_scheduled: ClassVar[bool] = True
    _takes_gemms: ClassVar[bool] = True
    _stands_for: ClassVar[str | None] = None
    """The recipe whose cast its `modify` makes."""
    _number: ClassVar[int] = 0

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._number = next(_definitions)

    def inspect(
        self, tensor: Tensor, context: FeatureContext
    ) -> Mapping[str, Tensor | float] | None:
        """Statistics to log, by name. Scalar tensors are not read until the step ends."""
        return None

    def modify(self, tensor: Tensor, context: FeatureContext) -> Tensor:
        """A new tensor for the GEMM to use, in place of the recipe's cast."""
        return tensor

    # The rest is for the built-in features and the adapter for Transformer Engine's.

    @classmethod
    def _defines(cls, method: str) -> bool:
        return getattr(cls, method) is not getattr(Feature, method)

    def _prepare(self, context: FeatureContext) -> None:
        """Raises ValueError if the layer or its recipe does not suit the feature."""

    def _summary_stats(self) -> list[str]:
        """What it logs from the one pass that all features and the NaN guard share."""
        return []

    def _is_summary_only(self) -> bool:
        return False

    def _pooling_of(self, name: str) -> str:
        return self.pooling.get(name, "mean")

    def _modifies_now(self, context: FeatureContext) -> bool:
        return self._defines("modify")

    def _allows_quantization(self, context: FeatureContext) -> bool:
        return True


@dataclass(frozen=True)
class Use:
    """A feature applied to one tensor. It acts on a GEMM if one is named, and else inspects."""

    key: Word
    kind: type[Feature]
    arguments: Mapping[str, Any]
    schedule: Schedule
    tensor: str | None
    gemm: str | None = None
