"""Finds the probes that leave a program's outputs as they are, in few attempts."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from numgap.numerics.metrics import identical

T = TypeVar("T")


def harmless_probes(
    names: Sequence[str],
    attempt: Callable[[list[str]], T | None],
    most_attempts: int,
    kind_of: Callable[[str], Hashable] = lambda name: name,
) -> tuple[list[str], T | None]:
    """The largest harmless set found, and what `attempt` gave for it.

    `names` are in execution order and together do harm, for which `attempt` returns None.
    Probes of the same kind as a harmful one are given up with it: layers repeat their fusions.
    """
    kept: list[str] = []
    result: T | None = None
    left = most_attempts

    def is_harmless(further: list[str]) -> bool:
        nonlocal left, result
        left -= 1
        found = attempt([*kept, *further])
        result = result if found is None else found
        return found is not None

    rest, follows_harm = list(names), False
    while rest and left > 0:
        harmless, harmful = 0, len(rest)
        while harmful - harmless > 1 and left > 0:
            # A fusion's inner tensors lie side by side.
            middle = 1 if follows_harm else (harmless + harmful) // 2
            follows_harm = False
            if is_harmless(rest[:middle]):
                harmless = middle
            else:
                harmful = middle
        kept += rest[:harmless]
        given_up = kind_of(rest[harmful - 1])
        rest, follows_harm = [name for name in rest[harmful:] if kind_of(name) != given_up], True
        if rest and left > 0 and is_harmless(rest):
            return [*kept, *rest], result
    return kept, result


def same_outputs(plain: Sequence[Sequence[Any]], probed: Sequence[Sequence[Any]]) -> bool:
    """For each call. A probed call returns its inner tensors after its outputs."""
    return all(
        identical(a, b) if isinstance(a, Tensor) else a == b
        for outputs, everything in zip(plain, probed, strict=True)
        for a, b in zip(outputs, everything, strict=False)
    )
