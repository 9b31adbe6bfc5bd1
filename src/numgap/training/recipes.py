"""Simulated low-precision recipes: which cast each operand of a GEMM gets."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from numgap.numerics.casts import scaled
from numgap.numerics.casts.elements import E4M3, E5M2, INT4, INT8, ElementFormat
from numgap.numerics.casts.scaled import Quantized
from numgap.storage.yaml_document import ConfigError, Word, keyed
from numgap.training.config.parameters import arguments_for

DELAYED, CURRENT, BLOCK = "fp8_delayed_scaling", "fp8_current_scaling", "fp8_block_scaling"
FP8_RECIPES = (DELAYED, CURRENT, BLOCK, "mxfp8")
_INT4_GROUP = (1, 32)


@dataclass(frozen=True)
class CastRecipe:
    name: Literal[
        "fp8_delayed_scaling",
        "fp8_current_scaling",
        "fp8_block_scaling",
        "mxfp8",
        "nvfp4",
        "int8",
        "int4",
    ]
    fp8_format: Literal["E4M3", "HYBRID"] | None = None
    """`HYBRID` has E5M2 gradients. It is the default of the per-tensor recipes."""
    margin: int = 0
    amax_history_len: int = 1024

    @property
    def is_per_tensor(self) -> bool:
        return self.name in (DELAYED, CURRENT)

    def element(self, role: str) -> ElementFormat:
        is_hybrid = self.fp8_format == "HYBRID" if self.fp8_format else self.is_per_tensor
        return E5M2 if is_hybrid and role == "gradient" else E4M3


def read_recipe(value: Any, key: Word) -> CastRecipe:
    entries = {"name": (Word("recipe"), value)} if isinstance(value, str) else keyed(value, key)
    recipe = CastRecipe(**arguments_for(CastRecipe, entries, key))
    unused = set() if recipe.name == DELAYED else {"margin", "amax_history_len"}
    unused |= set() if recipe.name in FP8_RECIPES else {"fp8_format"}
    for name in sorted(unused & {*entries}):
        raise ConfigError(entries[name][0], f"{recipe.name} has no {name!r}. Remove it.")
    if recipe.amax_history_len < 1 or not 0 <= recipe.margin < 127:
        raise ConfigError(key, "Give an amax_history_len of at least 1 and a margin from 0 to 126.")
    return recipe


def stateless_cast(
    recipe: str, matrix: Tensor, element: ElementFormat, *, square: bool
) -> Quantized:
    """`square` asks for the two-dimensional blocks that weights have."""
    if recipe == CURRENT:
        return scaled.per_tensor(matrix, element)
    if recipe == BLOCK:
        return scaled.power_of_two_blocks(matrix, element, (128 if square else 1, 128))
    if recipe == "mxfp8":
        return scaled.mxfp8(matrix, element)
    if recipe == "nvfp4":
        return scaled.nvfp4(matrix, (16 if square else 1, 16))
    if recipe == "int8":
        return scaled.integer(matrix, INT8, None)
    return scaled.integer(matrix, INT4, _INT4_GROUP)


class Caster:
    """One layer's casts under a recipe, with the state that they need."""

    def __init__(self, recipe: CastRecipe, seed_text: str) -> None:
        self.recipe, self._seed_text = recipe, seed_text
        self._histories: dict[str, _AmaxHistory] = {}
        self._step = self._draws = 0

    def begin_step(self, step: int) -> None:
        self._step, self._draws = step, 0
        for history in self._histories.values():
            history.roll()

    def record(self, role: str, operand: Tensor) -> None:
        if self.recipe.name == DELAYED:
            length = self.recipe.amax_history_len
            self._histories.setdefault(role, _AmaxHistory(length)).record(operand)

    def cast(self, role: str, matrix: Tensor, gemm: str | None = None) -> Quantized:
        """Casts a matrix.

        Blocks run along the rows. A cast that no GEMM asks for leaves the state as it is.
        """
        recipe = self.recipe
        if recipe.name == DELAYED:
            history = self._histories.get(role)
            amax = history.amax if history else None
            amax = matrix.new_zeros((), dtype=torch.float32) if amax is None else amax
            return scaled.per_tensor(matrix, recipe.element(role), amax, recipe.margin)
        if recipe.name == "nvfp4" and role != "weight":
            generator = self._generator(matrix.device, gemm) if role == "gradient" else None
            return scaled.nvfp4(matrix, generator=generator, hadamard=gemm == "wgrad")
        return stateless_cast(recipe.name, matrix, recipe.element(role), square=role == "weight")

    def _generator(self, device: torch.device, gemm: str | None) -> torch.Generator:
        seed = zlib.crc32(f"{self._seed_text} {self._step} {self._draws}".encode())
        self._draws += gemm is not None
        return torch.Generator(device).manual_seed(seed)


class _AmaxHistory:
    def __init__(self, length: int) -> None:
        self.amax: Tensor | None = None
        """The largest magnitude in the earlier steps."""
        self._length = length
        self._earlier: Tensor | None = None
        self._now: list[Tensor] = []

    def record(self, matrix: Tensor) -> None:
        # A loss scaler's overflow would otherwise void the scale for the whole history.
        self._now.append(matrix.abs().amax().float().nan_to_num(0, 0))

    def roll(self) -> None:
        if self._now:
            newest = torch.stack(self._now).amax(0, keepdim=True)
            kept = [] if self._earlier is None else [self._earlier]
            self._earlier = torch.cat([newest, *kept])[: self._length]
            self.amax = self._earlier.amax()
            self._now.clear()
