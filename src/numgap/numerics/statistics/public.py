"""`numgap.tensor_stats`: checks the request, and names the results."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from numgap.errors import InputError
from numgap.numerics.statistics.blockwise import BLOCKWISE, blockwise_dynamic_range
from numgap.numerics.statistics.passes import finish, start_summary
from numgap.numerics.statistics.summary import FREE, HISTOGRAM, NAMES

_BLOCK_DEFAULTS = {"block_size": 32, "dims": 1}

Request = str | Mapping[str, Mapping[str, int] | None]


def tensor_stats(
    tensor: Tensor, stats: Request | Iterable[Request] | None = None
) -> dict[str, Any]:
    """Statistics of all the elements of a tensor, by name, from one pass over it.

    `stats` lists the names; the default is all that cost nothing extra. Every value is a float,
    except that `exponent_histogram` maps exponents to counts. A statistic that is undefined, such
    as the `std` of one element or the `min` of none, is NaN.
    """
    _check(tensor)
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


def _check(tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        kind, advice = f"a {type(tensor).__name__}", "Convert it with torch.as_tensor()"
    elif tensor.is_complex():
        kind, advice = "a complex tensor", "Pass tensor.abs() or torch.view_as_real(tensor)"
    elif tensor.is_nested:
        kind, advice = "a nested tensor", "Pass tensor.values()"
    elif tensor.layout != torch.strided:
        kind, advice = f"a tensor with layout {tensor.layout}", "Pass tensor.to_dense()"
    elif tensor.is_quantized:
        kind, advice = "a quantized tensor", "Pass tensor.dequantize()"
    elif torch.nn.parameter.is_lazy(tensor):
        kind, advice = "an uninitialized parameter", "Run its module once first"
    elif tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor):
        kind, advice = "a meta or fake tensor, which has no values", "Pass one on a real device"
    elif hasattr(tensor, "device_mesh"):
        kind, advice = "a DTensor", "Pass tensor.to_local() or tensor.full_tensor()"
    elif torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        kind, advice = "a tensor inside a torch.func transform", "Return it from the transform"
    elif not _holds_one_number_each(tensor.dtype):
        kind, advice = f"a tensor of packed {tensor.dtype}", "Unpack it to a float dtype"
    else:
        return
    raise InputError(f"tensor_stats needs a dense tensor of real numbers, not {kind}. {advice}.")


def _holds_one_number_each(dtype: torch.dtype) -> bool:
    if dtype.is_floating_point:
        return dtype != torch.float4_e2m1fn_x2
    return dtype == torch.bool or str(dtype).endswith(("int8", "int16", "int32", "int64"))


def _listed(stats: Request | Iterable[Request] | None) -> Iterable[object]:
    if stats is None:
        return FREE
    return [stats] if isinstance(stats, str | Mapping) or not isinstance(stats, Iterable) else stats


def _parsed(request: object) -> tuple[str, dict[str, int] | None]:
    """The result's key, and the parameters if the statistic is blockwise."""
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
            return f"{name}_block_size_{blocks['block_size']}_dims_{blocks['dims']}", blocks
    raise InputError(
        f"{request!r} does not name a statistic. Give a name such as 'std', or "
        f"{ ({BLOCKWISE: _BLOCK_DEFAULTS}) }."
    )


def _require_known(name: object, known: Sequence[str], what: str) -> None:
    if name not in known:
        nearest = difflib.get_close_matches(str(name).lower(), known, n=1, cutoff=0.5)
        hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
        raise InputError(f"{name!r} is not a {what}.{hint} Choose from: {', '.join(known)}.")
