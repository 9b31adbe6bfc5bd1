"""Numbers as the page's JSON holds them: short, and as text where JSON has none."""

from __future__ import annotations

import json
import math


def short(value: float | None, digits: int = 4) -> float | str | None:
    if value is None or not math.isfinite(value):
        return None if value is None else json.dumps(value)
    rounded = float(f"{value:.{digits}g}")
    return rounded if math.isfinite(rounded) else value


def decibels(value: float | None) -> float | str | None:
    """Rounds a level once, as the terminal does."""
    return round(value, 1) if value is not None and math.isfinite(value) else short(value)
