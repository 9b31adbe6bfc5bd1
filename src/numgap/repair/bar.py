"""The quality that a repair must reach."""

from __future__ import annotations

import math
from dataclasses import astuple, dataclass

from numgap.errors import InputError


@dataclass(frozen=True)
class Bar:
    min_snr: float | None = None
    min_metric: float | None = None
    max_metric: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and (not isinstance(value, int | float) or math.isnan(value)):
                raise InputError(f"--{name.replace('_', '-')} is {value!r}. Give a number.")
        if None not in (self.min_metric, self.max_metric) and not self._allows(self.min_metric):
            raise InputError("--min-metric is above --max-metric, so nothing can meet both.")

    @property
    def is_set(self) -> bool:
        return any(value is not None for value in astuple(self))

    @property
    def needs_metric(self) -> bool:
        return self.min_metric is not None or self.max_metric is not None

    def is_met(self, snr_db: float, metric: float | None) -> bool:
        """NaN meets no bar."""
        is_close = self.min_snr is None or snr_db >= self.min_snr
        return is_close and (not self.needs_metric or self._allows(metric))

    def _allows(self, metric: float | None) -> bool:
        lowest = -math.inf if self.min_metric is None else self.min_metric
        highest = math.inf if self.max_metric is None else self.max_metric
        return metric is not None and lowest <= metric <= highest
