"""The features that log statistics: of a tensor, and of what its cast loses."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from numgap.numerics.casts.losses import CAST_STATISTICS, cast_statistic
from numgap.numerics.statistics.blockwise import BLOCKWISE, Blocks, blockwise_dynamic_range
from numgap.numerics.statistics.summary import NAMES
from numgap.results.training.rows import role_of
from numgap.storage.yaml_document import ConfigError, Word, choice, keyed
from numgap.training.config.parameters import arguments_for
from numgap.training.plan import Feature, FeatureContext, LayerPlan
from numgap.training.recipes import CURRENT, DELAYED, FP8_RECIPES
from numgap.training.vocabulary import OPERANDS


class LogTensorStats(Feature):
    """Logs statistics of tensors."""

    def __init__(self, stats: list[Any]) -> None:
        self._names: list[str] = []
        self._blocks: list[Blocks] = []
        for entry in stats:
            for word, options in entry.items() if isinstance(entry, dict) else [(entry, None)]:
                name = choice(word, [*NAMES, BLOCKWISE], "statistic")
                if name == BLOCKWISE:
                    self._blocks.append(_read_blocks(word, options))
                elif options is not None:
                    raise ConfigError(word, f"{name!r} has no options. Remove them.")
                else:
                    self._names.append(name)

    def inspect(self, tensor: Tensor, context: FeatureContext) -> Mapping[str, Tensor]:
        matrix, _ = context._plan.layout.as_matrix(context.tensor, tensor)
        both_ways = role_of(context.tensor) in ("activation", "weight")
        results = {}
        for blocks in self._blocks:
            # Square tiles are the same either way.
            forms = [matrix, matrix.T] if both_ways and blocks.dims == 1 else [matrix]
            ranges = (blockwise_dynamic_range(x, blocks.block_size, blocks.dims) for x in forms)
            results[blocks.stat + "_max_over_orientations" * both_ways] = functools.reduce(
                torch.maximum, ranges
            )
        return results

    def _summary_stats(self) -> list[str]:
        return self._names

    def _is_summary_only(self) -> bool:
        return not self._blocks

    def _pooling_of(self, name: str) -> str:
        return "max"


def _read_blocks(word: Word, options: Any) -> Blocks:
    blocks = Blocks(**arguments_for(Blocks, keyed(options or {}, word), word))
    if blocks.block_size < 1 or blocks.dims not in (1, 2):
        raise ConfigError(word, "Give a block_size of at least 1, and dims of 1 or 2.")
    return blocks


class _CastStatistic(NamedTuple):
    recipe: str | None
    """None for the one that the model trains with."""
    stat: str
    columnwise: bool = False


class _CastStatistics(Feature):
    _tensors = OPERANDS
    _spellings: ClassVar[dict[str, _CastStatistic]]
    _prefix: ClassVar[str] = ""
    _advice: ClassVar[str]

    def __init__(self, stats: list[str]) -> None:
        self._words = {choice(word, self._spellings, "statistic"): word for word in stats}

    def inspect(self, tensor: Tensor, context: FeatureContext) -> Mapping[str, Tensor]:
        plan, role = context._plan, role_of(context.tensor)
        cast = functools.cache(functools.partial(plan.shown_cast, role, tensor))
        results = {}
        for name in self._words:
            named, stat, columnwise = self._spellings[name]
            if recipe := self._recipe_for(plan, role, named):
                matrix, quantized, _ = cast(recipe, columnwise=columnwise)
                results[self._prefix + name] = cast_statistic(stat, matrix, quantized)
            else:
                plan.run.warn(
                    f"{type(self).__name__} skips {name!r} where the layer is not quantized that "
                    f"way. {self._advice}"
                )
        return results

    def _pooling_of(self, name: str) -> str:
        stat = self._spellings[name.removeprefix(self._prefix)].stat
        return {"scale_inv_min": "min_nonzero", "scale_inv_max": "max"}.get(stat, "mean")

    def _recipe_for(self, plan: LayerPlan, role: str, named: str | None) -> str | None:
        raise NotImplementedError


class LogFp8TensorStats(_CastStatistics):
    """Logs what a cast to FP8 loses."""

    _advice = "Give a `recipe`, or ask for a trial cast, as in 'mxfp8_underflows%'."
    _spellings: ClassVar = {
        "_".join(filter(None, [recipe, stat, "columnwise" * columnwise])): _CastStatistic(
            recipe, stat, columnwise
        )
        for recipe in (None, *FP8_RECIPES)
        for stat in CAST_STATISTICS
        for columnwise in (False, True)
    }

    def __init__(self, stats: list[str]) -> None:
        super().__init__(stats)
        for name, word in self._words.items():
            request = self._spellings[name]
            if request.recipe and (problem := _problem(request, request.recipe)):
                raise ConfigError(word, f"{name!r} {problem}")

    def _prepare(self, context: FeatureContext) -> None:
        if caster := context._plan.caster:
            for name in self._words:
                request, trained = self._spellings[name], caster.recipe.name
                if request.recipe == DELAYED != trained:
                    raise ValueError(f"{name!r} needs a history. Train with the recipe {DELAYED}.")
                if problem := _problem(request, request.recipe or trained):
                    raise ValueError(f"{name!r} {problem}")

    def _recipe_for(self, plan: LayerPlan, role: str, named: str | None) -> str | None:
        used = plan.recipe_of(role)
        return None if named == DELAYED != used else named or used


class LogNvfp4TensorStats(_CastStatistics):
    """Logs what the cast to NVFP4 loses."""

    _spellings: ClassVar = {stat: _CastStatistic(None, stat) for stat in ("underflows%", "mse")}
    _prefix = "nvfp4_"
    _advice = "Give `recipe='nvfp4'`."

    def _recipe_for(self, plan: LayerPlan, role: str, named: str | None) -> str | None:
        return "nvfp4" if plan.recipe_of(role) == "nvfp4" else None


def _problem(request: _CastStatistic, recipe: str) -> str | None:
    if request.stat == "overflows%" and recipe != DELAYED:
        return f"exists only under {DELAYED}, not under {recipe}. Remove it."
    if request.columnwise and recipe in (DELAYED, CURRENT):
        return f"needs blocks, and {recipe} has one scale. Remove '_columnwise'."
    return None
