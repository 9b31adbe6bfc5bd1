"""The feature `LogTensorStats`."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from numgap.numerics.statistics.blockwise import BLOCKWISE, Blocks, blockwise_dynamic_range
from numgap.numerics.statistics.summary import NAMES
from numgap.storage.yaml_document import ConfigError, Word, choice, keyed
from numgap.training.config.parameters import arguments_for
from numgap.training.features.base import Feature, FeatureContext
from numgap.training.vocabulary import role_of


class LogTensorStats(Feature):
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
