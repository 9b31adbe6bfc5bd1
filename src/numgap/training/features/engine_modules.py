"""Stand-ins for the modules that a feature written for Transformer Engine imports.

They are in `sys.modules` only while such a file loads, so the real packages may be installed.
"""

from __future__ import annotations

import contextlib
import logging
import sys
import types
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from numgap.errors import InputError
from numgap.storage.yaml_document import Word
from numgap.training.config import schedule

if TYPE_CHECKING:
    from numgap.training.plan import FeatureContext

T = TypeVar("T")

current: ContextVar[FeatureContext] = ContextVar("current")
"""Set while one of the feature's hooks runs."""

_REGISTERED = "_numgap_registered"
_log = logging.getLogger("numgap")


class Registry:
    @staticmethod
    def register_feature(namespace: str) -> Callable[[T], T]:
        def register(kind: T) -> T:
            setattr(kind, _REGISTERED, True)
            return kind

        return register


class TEConfigAPIMapper:
    """numgap reads the config itself."""


class GenericConfigAPIMapper(TEConfigAPIMapper):
    """The same, for features outside Transformer Engine's namespace."""


class _BaseLogger(GenericConfigAPIMapper):
    """`nvdlfw_inspect`'s `LogTensorStats`, from which features take their schedule and checks."""

    def _check_log_frequency(self, config: dict[str, Any], **given: Any) -> bool:
        schedule = (config.get(key) for key in ("freq", "start_step", "end_step", "start_end_list"))
        return enable_logging_at_current_step(self._get_current_iteration(**given), *schedule)

    def _get_current_iteration(self, iteration: int | None = None, **_: Any) -> int:
        return _context("_get_current_iteration").step if iteration is None else iteration

    def _check_params(self, config: dict[str, Any], layer_name: str, **given: Any) -> bool:
        return self._check_log_frequency(config, **given)


class MetricLogger:
    @staticmethod
    def log_scalar(name: str, value: Any, iteration: int, **_: Any) -> None:
        from numgap.training.inspection import as_scalar

        context = _context("MetricLogger.log_scalar")
        # Whichever way it is split, the row's metric is `name` again.
        parts = [context.layer, context.tensor]
        for kept in (parts, [context.layer, ""], ["", ""]):
            prefix = "".join(f"{part}_" for part in kept if part)
            if name.startswith(prefix):
                layer, tensor = kept
                stat, scalar = name.removeprefix(prefix), as_scalar(name, value)
                context._plan.run.readings.add_unpooled(int(iteration), layer, tensor, stat, scalar)
                return


class QuantizedTensor:
    """A simulated one: it holds the values that a real one would decode to."""

    def __init__(self, values: Tensor) -> None:
        self._values = values
        self.shape, self.dtype, self.device = values.shape, values.dtype, values.device

    def dequantize(self, dtype: Any = None) -> Tensor:
        return self._values.to(dtype or self.dtype)


class Quantizer:
    """The simulated recipe's cast."""

    def __init__(self, cast: Callable[[Tensor], Tensor]) -> None:
        self._cast = cast

    def quantize(self, tensor: Tensor) -> QuantizedTensor:
        return QuantizedTensor(self._cast(tensor))

    __call__ = quantize


def api_method(method: T) -> T:
    return method


def append_parent_docstring(parent: type) -> Callable[[type], type]:
    def append(kind: type) -> type:
        kind.__doc__ = "\n\n".join(filter(None, [kind.__doc__, parent.__doc__]))
        return kind

    return append


def enable_logging_at_current_step(
    current_step: int,
    freq: Any = 1,
    start_step: Any = 0,
    end_step: Any = -1,
    start_end_list: Any = None,
) -> bool:
    values = freq, start_step, end_step, start_end_list
    entries = {key: (Word(key), value) for key, value in zip(schedule.KEYS, values, strict=True)}
    return current_step in schedule.read_schedule(entries, lists_exclude_end=True)


def get_distributed_world_size(group: Any = None) -> int:
    return dist.get_world_size(group) if dist.is_available() and dist.is_initialized() else 1


def get_distributed_rank(group: Any = None) -> int:
    return dist.get_rank(group) if get_distributed_world_size(group) > 1 else 0


def gather_along_first_dim(
    input_: Tensor, process_group: Any, async_op: bool = False
) -> tuple[Tensor, None]:
    """It has always finished when it returns."""
    parts = [torch.empty_like(input_) for _ in range(get_distributed_world_size(process_group))]
    if len(parts) == 1:
        return input_, None
    dist.all_gather(parts, input_.contiguous(), process_group)
    return torch.cat(parts), None


def log_message(
    msg: str, layer_name: str | None = None, level: int = logging.INFO, **_: Any
) -> None:
    _log.log(level, "%s", f"LAYER={layer_name}: {msg}" if layer_name else msg)


def get_tensor_reduction_group() -> Any:
    return _context("get_tensor_reduction_group")._plan.run.ranks.group


def is_registered(kind: object) -> bool:
    return isinstance(kind, type) and vars(kind).get(_REGISTERED, False)


_MODULES: dict[str, list[Any]] = {
    "nvdlfw_inspect": [],
    "nvdlfw_inspect.api": [log_message, get_tensor_reduction_group],
    "nvdlfw_inspect.debug_features": [],
    "nvdlfw_inspect.debug_features.generic_feature_api": [GenericConfigAPIMapper],
    "nvdlfw_inspect.debug_features.log_tensor_stats": [type("LogTensorStats", (_BaseLogger,), {})],
    "nvdlfw_inspect.logging": [MetricLogger, enable_logging_at_current_step],
    "nvdlfw_inspect.registry": [Registry, api_method],
    "nvdlfw_inspect.utils": [
        append_parent_docstring,
        gather_along_first_dim,
        get_distributed_rank,
        get_distributed_world_size,
    ],
    "transformer_engine": [],
    "transformer_engine.debug": [],
    "transformer_engine.debug.features": [],
    "transformer_engine.debug.features.api": [TEConfigAPIMapper],
    "transformer_engine.pytorch": [QuantizedTensor, Quantizer],
    "transformer_engine.pytorch.tensor": [QuantizedTensor, Quantizer],
}


@contextlib.contextmanager
def standing_in() -> Iterator[None]:
    real = {name: sys.modules[name] for name in _MODULES if name in sys.modules}
    for name, members in _MODULES.items():
        module = sys.modules[name] = types.ModuleType(name)
        vars(module).update({member.__name__: member for member in members}, __path__=[])
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
    try:
        yield
    finally:
        for name in _MODULES:
            sys.modules.pop(name, None)
        sys.modules.update(real)


def _context(function: str) -> FeatureContext:
    try:
        return current.get()
    except LookupError:
        raise InputError(
            f"{function} works only inside a feature's hooks. Call it there."
        ) from None
