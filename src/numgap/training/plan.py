"""The base class of features, and the plan that applies a config's features to one layer.

They call each other: the plan runs a feature, which asks the plan for the layer's casts.
"""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, ParamSpec, TypeVar, get_args

import torch
from torch import Tensor

from numgap.errors import InputError, NumgapError, summarize
from numgap.numerics.casts.elements import E4M3
from numgap.numerics.casts.scaled import Quantized
from numgap.storage.yaml_document import Word
from numgap.training.config.schedule import Schedule
from numgap.training.layers import GemmAxes, Layer
from numgap.training.products import float8
from numgap.training.ranks import Ranks
from numgap.training.readings import Readings
from numgap.training.recipes import Caster, stateless_cast
from numgap.training.taps.values import version_of
from numgap.training.vocabulary import GEMMS, INSPECTED, is_columnwise

P = ParamSpec("P")
T = TypeVar("T")

Pooling = Literal["mean", "sum", "min", "max"]
POOLINGS = get_args(Pooling)
_definitions = itertools.count(1)


@dataclass(frozen=True)
class FeatureContext:
    """Which tensor a feature has been given."""

    step: int
    layer: str
    tensor: str
    """`activation`, `weight`, `output`, `gradient`, `dgrad`, `wgrad`, or another of a config's."""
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

    _tensors: ClassVar[tuple[str, ...]] = INSPECTED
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
        """Returns a new tensor for the GEMM to use, in place of the recipe's cast."""
        return tensor

    # The rest is for the built-in features and the adapter for Transformer Engine's.

    @classmethod
    def _defines(cls, method: str) -> bool:
        return getattr(cls, method) is not getattr(Feature, method)

    def _prepare(self, context: FeatureContext) -> None:
        """Raises ValueError if the layer or its recipe does not suit the feature."""

    def _summary_stats(self) -> list[str]:
        """Returns what it logs from the one pass that all features and the NaN guard share."""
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


@dataclass
class SharedState:
    """What all layers share."""

    ranks: Ranks
    folder: Path | None
    step: int = 0
    first_step: int = 0
    is_paused: bool = False
    readings: Readings = field(default_factory=Readings)
    has_dumped: bool = False
    is_quiet: bool = False
    warnings: dict[str, None] = field(default_factory=dict)
    dtypes: set[torch.dtype] = field(default_factory=set)
    """The formats that the model has been seen to compute in."""
    changed: set[Layer] = field(default_factory=set)
    """The layers of which a simulation has changed a tensor."""
    shown: set[str] = field(default_factory=set)
    """The tensors, by their names in the config, that a feature has been given."""

    def warn(self, message: str) -> None:
        if message not in self.warnings and not self.is_quiet:
            warnings.warn(f"numgap: {message}", stacklevel=2)
        self.warnings[message] = None

    def shielded(self, function: Callable[P, T]) -> Callable[P, T | None]:
        """Returns the function, with a warning in place of any error: the training must go on."""

        def shield(*args: P.args, **kwargs: P.kwargs) -> T | None:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                self.warn(f"Part of a step went unwatched, because of {summarize(error)}.")
                return None

        return shield


@dataclass(frozen=True)
class Bound:
    use: Use
    feature: Feature


class LayerPlan:
    def __init__(self, layer: Layer, run: SharedState, caster: Caster | None) -> None:
        self.layer, self.run, self.caster = layer, run, caster
        self.layout = layer.layout or GemmAxes()
        self.inspectors: dict[str, list[Bound]] = defaultdict(list)
        self.actors: dict[str, list[Bound]] = defaultdict(list)
        """The features that act on each GEMM."""
        self.due: dict[str, list[Bound]] = {}
        """The inspectors of this step, by tensor."""
        self.seen_weights: set[str] = set()
        self.autocast_dtype: torch.dtype | None = None
        self.is_tapped = False
        """Whether a feature or the NaN guard wants its tensors in this step."""
        self.may_wrap_product = layer.has_gemms and layer.host is None and not layer.is_standard
        self.is_seen_inside = False
        """Whether its tensors are taken at its product, and not from its inputs and outputs."""
        self.is_inner = False
        """Whether it lies in a block that the guard scans as one layer in this step."""

    @property
    def is_simulated(self) -> bool:
        return self.caster is not None or bool(self.actors)

    def describe(self) -> str:
        uses = (
            b.use for bound in (*self.inspectors.values(), *self.actors.values()) for b in bound
        )
        parts = [f"{use.key} ({', '.join(filter(None, [use.tensor, use.gemm]))})" for use in uses]
        recipe = [f"simulated {self.caster.recipe.name}"] if self.caster else []
        return "; ".join(dict.fromkeys(recipe + parts))

    def begin_step(self) -> None:
        self.seen_weights.clear()
        self.due = {
            role: due
            for role, bound in self.inspectors.items()
            if (due := [b for b in bound if self.run.step in b.use.schedule])
        }
        if self.caster:
            self.caster.begin_step(self.run.step)

    def context(self, tensor: str | None, gemm: str | None = None) -> FeatureContext:
        return FeatureContext(self.run.step, self.layer.name, tensor or "", gemm, self)

    def is_quantized(self, gemm: str) -> bool:
        return self.caster is not None and all(
            bound.feature._allows_quantization(self.context(bound.use.tensor, gemm))
            for bound in self._acting(gemm)
        )

    def recipe_of(self, role: str) -> str | None:
        """Returns the recipe whose cast of the operand a GEMM takes in this step."""
        if float8.casts(self.layer.module, role):
            return float8.TORCHAO
        for name, gemm in GEMMS.items():
            if self.caster and role in gemm.operands and self.is_quantized(name):
                own = [b.feature for b in self._modifiers(name) if b.use.tensor == role]
                if recipe := own[0]._stands_for if own else self.caster.recipe.name:
                    return recipe
        return None

    def shown_cast(
        self, role: str, tensor: Tensor, recipe: str, *, columnwise: bool = False
    ) -> tuple[Tensor, Quantized, Callable[[Tensor], Tensor]]:
        """Returns the matrix that a GEMM would get, its cast, and the inverse function.

        Changes no state.
        """
        is_own = recipe == float8.TORCHAO
        # torchao follows autocast only for its input, and only on CUDA.
        is_cast = (role == "activation" and tensor.is_cuda) if is_own else role != "gradient"
        if is_cast and self.autocast_dtype and tensor.dtype != torch.float64:
            tensor = tensor.to(self.autocast_dtype)
        matrix, restore = self.oriented(role, tensor, columnwise)
        if is_own:
            return matrix, float8.float8_cast(self.layer.module, role, matrix, columnwise), restore
        caster = self.caster
        if caster and recipe == caster.recipe.name:
            return matrix, caster.cast(role, matrix), restore
        element = caster.recipe.element(role) if caster and caster.recipe.name != "mxfp8" else E4M3
        return matrix, stateless_cast(recipe, matrix, element, square=True), restore

    def is_changed(self) -> bool:
        """Returns whether any GEMM may differ in this step from the model's own."""
        return any(self.is_quantized(gemm) or self._modifiers(gemm) for gemm in GEMMS)

    def prepared(self, gemm: str, role: str, tensor: Tensor) -> Tensor:
        """Returns what the GEMM takes in place of an operand, or gives in place of its result."""
        if self.caster and role in GEMMS[gemm].operands and tensor.numel():
            self.caster.record(role, tensor)
        modifiers = [bound for bound in self._modifiers(gemm) if bound.use.tensor == role]
        if not modifiers and not (role in GEMMS[gemm].operands and self.is_quantized(gemm)):
            return tensor
        self.run.changed.add(self.layer)
        if modifiers:
            return self._modified(modifiers[0], tensor)
        return self.recipe_cast(gemm, role, tensor)

    def recipe_cast(self, gemm: str | None, role: str, tensor: Tensor) -> Tensor:
        if self.caster is None or not tensor.numel():
            return tensor
        matrix, restore = self.oriented(role, tensor, is_columnwise(gemm, role))
        return restore(self.caster.cast(role, matrix, gemm).dequantized())

    def oriented(
        self, name: str, tensor: Tensor, columnwise: bool
    ) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Returns the matrix to cast, and a function that gives the result the tensor's form."""
        matrix, restore = self.layout.as_matrix(name, tensor)
        if columnwise:
            return matrix.T, lambda values: restore(values.T).to(tensor.dtype)
        return matrix, lambda values: restore(values).to(tensor.dtype)

    @contextlib.contextmanager
    def running(self, bound: Bound, tensor: Tensor) -> Iterator[None]:
        """Surrounds a feature's own code, which must leave the model's tensor and graph alone."""
        where = f"the {bound.use.tensor} of {self.layer.name!r} in step {self.run.step}"
        version = version_of(tensor)
        try:
            with torch.no_grad(), torch.autocast(tensor.device.type, enabled=False):
                yield
        except NumgapError as error:
            raise InputError(f"{bound.use.key} on {where}: {error}") from error
        except Exception as error:
            raise InputError(
                f"{bound.use.key} failed on {where}, with {summarize(error)}. "
                "The traceback above shows the line."
            ) from error
        if version_of(tensor) != version:
            raise InputError(f"{bound.use.key} changed {where} in place. Let it work on a clone.")

    def _acting(self, gemm: str) -> list[Bound]:
        return [b for b in self.actors.get(gemm, ()) if self.run.step in b.use.schedule]

    def _modifiers(self, gemm: str) -> list[Bound]:
        return [
            bound
            for bound in self._acting(gemm)
            if bound.use.tensor
            and bound.feature._modifies_now(self.context(bound.use.tensor, gemm))
        ]

    def _modified(self, bound: Bound, tensor: Tensor) -> Tensor:
        if not tensor.numel():
            return tensor
        with self.running(bound, tensor):
            result = bound.feature.modify(
                tensor.detach(), self.context(bound.use.tensor, bound.use.gemm)
            )
            if not isinstance(result, Tensor) or result.shape != tensor.shape:
                got = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
                raise InputError(f"It returned {got}. Return a tensor of {list(tensor.shape)}.")
        return result.to(tensor.dtype)
