"""`numgap.tensor_stats`: checks the request, and names the results."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from numgap.errors import InputError
from numgap.numerics.statistics.blockwise import BLOCKWISE, Blocks, blockwise_dynamic_range
from numgap.numerics.statistics.passes import finish, start_summary
from numgap.numerics.statistics.readable import require_readable
from numgap.numerics.statistics.summary import FREE, HISTOGRAM, NAMES

_BLOCK_DEFAULTS = dataclasses.asdict(Blocks())

StatNames = str | Mapping[str, Mapping[str, int] | None]


def tensor_stats(
    tensor: Tensor, stats: StatNames | Iterable[StatNames] | None = None
) -> dict[str, Any]:
    """Statistics of all the elements of a tensor, by name, from one pass over it.

    `stats` lists the names; the default is all that cost nothing extra. Every value is a float,
    except that `exponent_histogram` maps exponents to counts. A statistic that is undefined, such
    as the `std` of one element or the `min` of none, is NaN.
    """
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_measure)(tensor, stats)
    return _measure(tensor, stats)


def _measure(tensor: Tensor, stats: StatNames | Iterable[StatNames] | None) -> dict[str, Any]:
    require_readable(tensor)
    requests = dict(map(_parsed, _listed(stats)))
    if not requests.keys().isdisjoint(NAMES):
        [summary] = finish([start_summary(tensor, requests)])
    results: dict[str, Any] = {}
    for name, blocks in requests.items():
        if blocks is not None:
            results[name] = blockwise_dynamic_range(tensor, **blocks).item()
        else:
            results[name] = summary.exponents if name == HISTOGRAM else summary.statistic(name)
    return results


def _listed(stats: StatNames | Iterable[StatNames] | None) -> Iterable[object]:
    if stats is None:
        return FREE
    return [stats] if isinstance(stats, str | Mapping) or not isinstance(stats, Iterable) else stats


def _parsed(request: object) -> tuple[str, dict[str, int] | None]:
    """Returns the result's key, and the parameters if the statistic is blockwise."""
    if isinstance(request, str):
        _require_known(request, (*NAMES, BLOCKWISE), "statistic")
        return request, _BLOCK_DEFAULTS if request == BLOCKWISE else None
    if isinstance(request, Mapping) and len(request) == 1:
        [(name, given)] = request.items()
        _require_known(name, (*NAMES, BLOCKWISE), "statistic")
        if name == BLOCKWISE and isinstance(given, Mapping | None):
            blocks = {**_BLOCK_DEFAULTS, **(given or {})}
            for parameter in blocks:
                _require_known(parameter, list(_BLOCK_DEFAULTS), f"parameter of {BLOCKWISE}")
            return Blocks(**blocks).stat, blocks
    raise InputError(
        f"{request!r} does not name a statistic. Give a name such as 'std', or "
        f"{ ({BLOCKWISE: _BLOCK_DEFAULTS}) }."
    )


def _require_known(name: object, known: Sequence[str], what: str) -> None:
    if name not in known:
        nearest = difflib.get_close_matches(str(name).lower(), known, n=1, cutoff=0.5)
        hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
        raise InputError(f"{name!r} is not a {what}.{hint} Choose from: {', '.join(known)}.")
