"""The quality that a repair must reach, and what it may spend."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from numgap.errors import InputError

Objective = Literal["size", "latency"]

_SPARE, _METRIC_STRIDE = 0.9, 0.7
_FIGURES = {
    "min_snr": "snr_db",
    "min_metric": "metric",
    "max_metric": "metric",
    "min_top1": "top1",
    "max_kl": "kl_divergence",
}


class Quality(NamedTuple):
    snr_db: float
    metric: float | None = None
    top1: float | None = None
    kl_divergence: float | None = None


@dataclass(frozen=True)
class Bar:
    min_snr: float | None = None
    min_metric: float | None = None
    max_metric: float | None = None
    min_top1: float | None = None
    max_kl: float | None = None

    def __post_init__(self) -> None:
        _require_numbers(vars(self))
        if None not in (self.min_metric, self.max_metric) and not self._allows(self.min_metric):
            raise InputError("--min-metric is above --max-metric, so nothing can meet both.")
        if not 0 <= (self.min_top1 or 0) <= 1:
            raise InputError(
                f"--min-top1 is {self.min_top1:g}. Give a fraction from 0 to 1, such as 0.95."
            )
        if self.max_kl is not None and self.max_kl <= 0:
            raise InputError(f"--max-kl is {self.max_kl:g}. Give a positive number, such as 0.1.")

    @property
    def is_set(self) -> bool:
        return any(value is not None for value in vars(self).values())

    @property
    def needs_metric(self) -> bool:
        return self.min_metric is not None or self.max_metric is not None

    @property
    def needs_task(self) -> bool:
        return self.min_top1 is not None or self.max_kl is not None

    def is_met(self, quality: Quality) -> bool:
        """NaN meets no bar."""
        return (
            _within(quality.snr_db, self.min_snr, None)
            and self._allows(quality.metric)
            and _within(quality.top1, self.min_top1, None)
            and _within(quality.kl_divergence, None, self.max_kl)
        )

    def allowed_part(self, quality: Quality) -> float:
        """Estimates how much of the loss behind these figures may be left, with some to spare."""
        parts = [1.0 if self._allows(quality.metric) else _METRIC_STRIDE]
        if self.min_snr is not None:
            parts.append(10 ** (min(quality.snr_db - self.min_snr, 0) / 10))
        if self.max_kl is not None and quality.kl_divergence:
            parts.append(self.max_kl / quality.kl_divergence)
        if self.min_top1 is not None and quality.top1 is not None and quality.top1 < 1:
            # Predictions flip in proportion to the error's size, and the loss is its square.
            parts.append(((1 - self.min_top1) / (1 - quality.top1)) ** 2)
        return _SPARE * min(part for part in parts if not math.isnan(part))

    def tightened(self, expected: Quality, seen: Quality) -> Bar:
        """The bar for a forecast that said `expected`, where the truth turned out to be `seen`."""
        changed: dict[str, float] = {}
        for name, figure in _FIGURES.items():
            bar, promised, real = (
                getattr(self, name),
                getattr(expected, figure),
                getattr(seen, figure),
            )
            if None in (bar, promised, real) or not math.isfinite(promised - real):
                continue
            if name == "max_kl" and real > bar:
                changed[name] = max(_SPARE * bar * promised / real, math.ulp(0))
            elif real < bar if name.startswith("min") else real > bar:
                moved = promised + (bar - real) / _SPARE
                changed[name] = min(moved, 1.0) if name == "min_top1" else moved
        is_band = None not in (self.min_metric, self.max_metric)
        return replace(
            self, **{k: v for k, v in changed.items() if not (is_band and "metric" in k)}
        )

    def _allows(self, metric: float | None) -> bool:
        return _within(metric, self.min_metric, self.max_metric)


@dataclass(frozen=True)
class Budget:
    optimize: Objective = "size"
    stay_quantized: bool = False
    max_growth: float | None = None
    """In percent of the unchanged artefact's bytes."""

    def __post_init__(self) -> None:
        _require_numbers({"max_growth": self.max_growth})
        if self.optimize not in ("size", "latency"):
            raise InputError(f"--optimize is {self.optimize!r}. Choose size or latency.")
        if (self.max_growth or 0) < 0:
            raise InputError(f"--max-growth is {self.max_growth:g}. Give a percentage, such as 5.")

    @property
    def is_set(self) -> bool:
        return self.stay_quantized or self.max_growth is not None

    def most_bytes(self, unchanged: int | None) -> float:
        if self.max_growth is None or unchanged is None:
            return math.inf
        # Growth is judged as it is shown, to a tenth of a percent.
        return unchanged * (1 + (self.max_growth + 0.049) / 100)


def _within(value: float | None, lowest: float | None, highest: float | None) -> bool:
    if value is None:
        return lowest is None and highest is None
    return (lowest is None or value >= lowest) and (highest is None or value <= highest)


def _require_numbers(options: dict[str, object]) -> None:
    for name, value in options.items():
        if value is not None and (not isinstance(value, int | float) or math.isnan(value)):
            raise InputError(f"--{name.replace('_', '-')} is {value!r}. Give a number.")
