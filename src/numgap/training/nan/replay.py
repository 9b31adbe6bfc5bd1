"""Finds the operator that made a NaN or an infinity, by running a copy of its module once more."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import numbers
import random
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from numgap.results.source.provenance import SourceLine
from numgap.training.layers import Layer, layers_of
from numgap.training.nan.records import NanOperator, call_site
from numgap.training.taps.values import floats_in

_PLAIN = (str, numbers.Number, torch.dtype, torch.device, slice)


class ModuleReplay:
    def __init__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._module = module
        self._arguments = pytree.tree_map(_private, (args, kwargs))

    def find_operator(self) -> NanOperator | None:
        """Returns None unless the copy's output is damaged too, by an operator that it runs."""
        args, kwargs = self._arguments
        try:
            with torch.no_grad(), _random_states_kept(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                shadow = _shadow(self._module)
                with _Tracker(shadow) as tracker:
                    output = shadow.forward(*args, **kwargs)
        except Exception:
            # The report then names the lines around it.
            return None
        return next(filter(None, map(tracker.origin_of, floats_in(output))), None)


@contextlib.contextmanager
def _random_states_kept() -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _shadow(module: nn.Module) -> nn.Module:
    """Shares the weights, but has no hooks, and state of its own to change."""
    shadow = object.__new__(type(module))
    for name, value in vars(module).items():
        if "_hooks" in name and isinstance(value, dict):
            vars(shadow)[name] = type(value)()
        elif isinstance(value, Tensor):
            vars(shadow)[name] = _private(value)
        elif name not in ("forward", "_compiled_call_impl"):
            vars(shadow)[name] = _own_state(value)
    for name, child in module._modules.items():
        shadow._modules[name] = None if child is None else _shadow(child)
    # Autocast would keep the cast of a parameter, made here without its gradient.
    vars(shadow)["_parameters"] = pytree.tree_map_only(
        Tensor, Tensor.detach, {**module._parameters}
    )
    vars(shadow)["_buffers"] = pytree.tree_map(_private, {**module._buffers})
    return shadow


def _own_state(value: Any) -> Any:
    if isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
        return copy.deepcopy(value)
    return copy.copy(value) if isinstance(value, list | dict | set | torch.Generator) else value


def _private(value: Any) -> Any:
    """Returns a copy of an argument.

    An object that the module might change, such as a cache, is left out.
    """
    if isinstance(value, Tensor):
        return value.detach().clone()
    return value if isinstance(value, _PLAIN) else None


class _Tracker(TorchDispatchMode):
    """Hands the origin of each damaged tensor on to the damaged results that it leads to."""

    def __init__(self, shadow: nn.Module) -> None:
        super().__init__()
        self._running = [NanOperator("", None, "", bool(shadow._modules))]
        for layer in layers_of([shadow])[1:]:
            if layer.host is None:
                layer.module.register_forward_pre_hook(functools.partial(self._enter, layer))
                layer.module.register_forward_hook(self._leave)
        self._weights = {
            parameter.untyped_storage().data_ptr() for parameter in shadow.parameters()
        }
        self._origins: dict[int, tuple[Tensor, NanOperator | None]] = {}

    def origin_of(self, tensor: Tensor) -> NanOperator | None:
        return self._origins.get(tensor.untyped_storage().data_ptr(), (None, None))[1]

    def _enter(self, layer: Layer, *_: object) -> None:
        # Of a linear layer, the line that calls it says more than the one inside it.
        site = _line() if layer.is_standard else None
        self._running.append(NanOperator("", site, layer.name, bool(layer.module._modules)))

    def _leave(self, *_: object) -> None:
        self._running.pop()

    def _here(self, name: str) -> NanOperator:
        running = self._running[-1]
        return running._replace(name=name, source=running.source or _line())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = pytree.tree_leaves((args, kwargs))
        written = (
            floats_in([args[:1], (kwargs or {}).get("out")]) if func._schema.is_mutable else []
        )
        if any(tensor.untyped_storage().data_ptr() in self._weights for tensor in written):
            raise RuntimeError("The copy would change a weight that it shares.")
        damaged = [x for x in given if _is_damaged(x)]
        inherited = next(filter(None, (self.origin_of(x) for x in floats_in(damaged))), None)
        has_nan = any(x.isnan().any() for x in floats_in(damaged))
        results = func(*args, **(kwargs or {}))
        for result in [] if "empty" in func.__name__ else floats_in(results):
            if not _is_damaged(result):
                continue
            # A mask hands its infinities on, and is no origin. The operator that makes NaN of
            # them is one.
            is_maker = not damaged or (not has_nan and bool(result.isnan().any()))
            own = self._here(str(func.overloadpacket)) if is_maker else None
            self._origins[result.untyped_storage().data_ptr()] = result, inherited or own
        return results


def _line() -> SourceLine | None:
    """Returns the user's line that runs now, or None inside one of torch's own modules."""
    return call_site(below=ModuleReplay.find_operator.__code__)


def _is_damaged(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point() and not value.isfinite().all()
    return isinstance(value, float) and not math.isfinite(value)
