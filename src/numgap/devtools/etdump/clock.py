"""Turns a dump's ticks into time. Nothing in a dump names its unit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from numgap.errors import InputError, summarize
from numgap.formats.flatbuffers.table_columns import Column

PER_SECOND = {"ns": 1e9, "us": 1e6, "ms": 1e3, "s": 1.0}
SCALES = (*PER_SECOND, "cycles")

Converter = Callable[[int | str, float], float]
"""From a delegate's event and its ticks to the profile's unit."""


@dataclass(frozen=True)
class Clock:
    scale: str = "ns"
    delegate_scale: str | Converter | None = None

    def __post_init__(self) -> None:
        named = [] if callable(self.delegate_scale) else [self.delegate_scale or self.scale]
        for scale in (self.scale, *named):
            if scale not in SCALES:
                raise InputError(f"{scale!r} is no time scale. Choose from: {', '.join(SCALES)}.")
        if any((scale == "cycles") != (self.scale == "cycles") for scale in named):
            raise InputError(
                "Cycles cannot be turned into time without the clock's rate. Give both scales as "
                "cycles or neither; in Python, delegate_time_scale may be a function."
            )

    @property
    def unit(self) -> Literal["ms", "cycles"]:
        return "cycles" if self.scale == "cycles" else "ms"

    def time(self, ticks: Column, identifier: int | str | None = None) -> Column:
        scale = self.scale if identifier is None else self.delegate_scale or self.scale
        if isinstance(scale, str):
            return ticks / (PER_SECOND.get(scale, 1e3) / 1e3)
        assert identifier is not None
        try:
            times = [float(scale(identifier, count)) for count in ticks.ravel().tolist()]
        except Exception as error:
            raise InputError(
                f"delegate_time_scale failed with {summarize(error)}\n"
                "It takes an event's identifier and its ticks, and must return one number."
            ) from error
        return np.array(times).reshape(ticks.shape)
