"""A comparison as an assertion in the user's own tests."""

from __future__ import annotations

import math
import numbers
from typing import Any, overload

from rich.console import RenderableType

from numgap.api.compare import compare
from numgap.api.request import TargetChoice
from numgap.errors import InputError, TargetError
from numgap.render import terminal
from numgap.render.side_by_side import side_by_side
from numgap.render.text import offscreen, plain
from numgap.results.comparison import Comparison
from numgap.results.side_by_side import SideBySide


@overload
def assert_matches(
    model: Any, inputs: Any = None, *, target: TargetChoice | None = None, **options: Any
) -> Comparison: ...


@overload
def assert_matches(
    model: Any, inputs: Any = None, *, target: list[Any] | tuple[Any, ...], **options: Any
) -> SideBySide: ...


def assert_matches(
    model: Any,
    inputs: Any = None,
    *,
    target: Any = None,
    min_snr: float | None = None,
    baseline: Any = None,
    **options: Any,
) -> Comparison | SideBySide:
    """Compare as `numgap.compare` does, and fail where `numgap compare` would exit with 1 or 3.

    Args:
        min_snr: The lowest SNR of the output that passes, in dB. Without it and without a
            baseline, it is 10 dB.
        baseline: A folder that `out=` wrote. Neither the output nor a site may have got worse.
        options: Those of `numgap.compare`.

    Raises:
        AssertionError: With the diagnosis as its message.
        InputError: The model, an input or an option cannot be used.
    """
    __tracebackhide__ = True
    if min_snr is not None and (not isinstance(min_snr, numbers.Real) or math.isnan(min_snr)):
        raise InputError(f"min_snr is {min_snr!r}. Give a number of dB.")
    try:
        result: Comparison | SideBySide = compare(
            model, inputs, target=target, baseline=baseline, min_snr=min_snr, **options
        )
    except TargetError as error:
        raise AssertionError(f"The target gave no result. {error}") from None
    if not result.passes(min_snr):
        raise AssertionError(_diagnosis(result, min_snr))
    return result


def _diagnosis(result: Comparison | SideBySide, min_snr: float | None) -> str:
    parts: list[RenderableType]
    if isinstance(result, Comparison):
        parts = [terminal.comparison(result, min_snr)]
    else:
        failing = [each for each in result.comparisons if not each.passes(min_snr)]
        names = [each.target for each in failing] + [each.target for each in result.failures]
        # A test's summary shows only the first line.
        parts = [plain(f"The model fails on {', '.join(names)}."), ""]
        parts.append(side_by_side(result, min_snr, with_baselines=False))
        for failed in failing:
            parts += ["", plain(f"On {failed.target}:"), terminal.comparison(failed, min_snr)]
    return offscreen(*parts)
