"""Stands in for `nvdlfw_inspect.api` in a training script, on any `torch.nn` model."""

from __future__ import annotations

import dataclasses
import inspect
import logging
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from numgap.api.watch import WatchOptions, catalogue_of, start_watcher
from numgap.errors import InputError
from numgap.storage.yaml_document import advice
from numgap.training.config.parameters import settings_of
from numgap.training.features.catalogue import Catalogue
from numgap.training.features.engine_modules import log_message
from numgap.training.layers import layers_of
from numgap.training.ranks import Ranks
from numgap.training.watcher import Watcher

__all__ = [
    "base",
    "end_debug",
    "explain_features",
    "get_tensor_reduction_group",
    "infer_and_assign_layer_names",
    "initialize",
    "initialize_training_step",
    "list_features",
    "log_message",
    "set_tensor_reduction_group",
    "set_weight_tensor_tp_group_reduce",
    "step",
]

_log = logging.getLogger("numgap")


@dataclasses.dataclass
class _DebugState:
    options: WatchOptions
    messages: logging.Handler
    earlier_level: int
    model: Any = None
    watcher: Watcher | None = None
    stop_waiting: Callable[[], None] = lambda: None

    def change(self, **changes: Any) -> None:
        """Changes the options. A watcher's settings are fixed, so a new one takes over."""
        if self.watcher is not None:
            changes.setdefault("start_step", self.watcher.current_step)
            self.watcher.close()
        self.options, self.watcher = dataclasses.replace(self.options, **changes), None
        if self.model is not None:
            self.watcher = start_watcher(self.model, self.options)


_state: _DebugState | None = None


def initialize(
    config_file: Any = "",
    feature_dirs: Any = None,
    statistics_logger: Any = None,
    log_dir: Any = ".",
    init_training_step: int = 0,
    tb_writer: Any = None,
    default_logging_enabled: bool = False,
    *,
    recipe: Any = None,
    tp_group: Any = None,
) -> None:
    """Watches the model that `infer_and_assign_layer_names` gets, or else the first to be called.

    The last two arguments are `numgap.watch`'s.
    """
    global _state
    if _state is not None:
        raise InputError("The debug API is initialized already. Call end_debug() first.")
    own = statistics_logger or tb_writer
    sinks = [*filter(None, [own]), *["text"] * (own is None or default_logging_enabled)]
    options = WatchOptions(
        config_file or None, log_dir, recipe, feature_dirs, sinks, init_training_step
    )
    options = dataclasses.replace(
        options, tp_group=tp_group, has_engine_names=True, may_follow_optimizer=False
    )
    _state = _DebugState(options, _message_file(Path(log_dir).expanduser()), _log.level)
    _log.setLevel(logging.INFO)
    _wait_for_model(_state)


def infer_and_assign_layer_names(model: Any) -> None:
    state = _initialized()
    state.stop_waiting()
    state.model = model
    state.change(takes_given_names=False)


def list_features() -> None:
    print(_catalogue().names())


def explain_features(features: str | list[str] | None = None) -> None:
    """Prints what each of the features does, and its settings. The default is "all"."""
    catalogue = _catalogue()
    names = [features] if isinstance(features, str) else features
    for name in catalogue.names() if features in (None, "all") else names or ():
        # Transformer Engine lists a feature with its namespace.
        if (kind := catalogue.find(name.rpartition(".")[2])) is None:
            raise InputError(f"There is no feature {name!r}. {advice(name, catalogue.names())}")
        settings = ", ".join(settings_of(kind)) or "none"
        print(f"{name}: {inspect.cleandoc(kind.__doc__ or '')}\nIts own settings: {settings}.\n")


def step() -> None:
    if _state is not None:
        _watcher().step()


def end_debug() -> None:
    global _state
    state, _state = _state, None
    if state is None:
        return
    state.stop_waiting()
    try:
        if state.watcher is not None:
            state.watcher.close()
    finally:
        _log.setLevel(state.earlier_level)
        _log.removeHandler(state.messages)
        state.messages.close()


def initialize_training_step(train_step: int) -> None:
    if _state is not None and _state.watcher is not None:
        _state.watcher._move_to(train_step)
    elif _state is not None:
        _state.change(start_step=train_step)


def set_tensor_reduction_group(group: Any, layer_name: str | None = None) -> None:
    """As in `nvdlfw_inspect`, the group is that of all layers, whatever `layer_name` says."""
    _initialized().change(group=group)


def get_tensor_reduction_group() -> Any:
    return _initialized().options.group


def set_weight_tensor_tp_group_reduce(enabled: bool) -> None:
    _initialized().change(pools_weights=enabled)


def _log_tensor_stats(layer_name: str, *, tensor_name: str, tensor: Any, **_: Any) -> None:
    _watcher().inspect(layer_name, tensor_name, tensor)


base = types.SimpleNamespace(log_tensor_stats=_log_tensor_stats)


def _wait_for_model(state: _DebugState) -> None:
    """A hook would come too late for the first call, so `Module.__call__` is wrapped until then."""
    kind: Any = nn.Module
    call = kind.__call__

    def first_call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        is_waiting = not torch.compiler.is_compiling() and _state is state and state.model is None
        if is_waiting and any(layer.has_gemms for layer in layers_of([module])):
            state.stop_waiting()
            state.model = module
            state.change()
        return call(module, *args, **kwargs)

    def stop() -> None:
        if kind.__call__ is first_call:
            kind.__call__ = call

    kind.__call__, state.stop_waiting = first_call, stop


def _catalogue() -> Catalogue:
    return catalogue_of(_initialized().options.feature_dirs)


def _initialized() -> _DebugState:
    if _state is None:
        raise InputError("The debug API is not initialized. Call initialize() first.")
    return _state


def _watcher() -> Watcher:
    watcher = _initialized().watcher
    if watcher is None:
        raise InputError("No model has run yet. Call it, or infer_and_assign_layer_names(model).")
    return watcher


class _MessageFile(logging.FileHandler):
    def emit(self, record: logging.LogRecord) -> None:
        super().emit(record)
        # Any handler turns off Python's own printing of warnings, such as the first NaN.
        is_alone = not logging.getLogger().handlers
        if is_alone and logging.lastResort and record.levelno >= logging.WARNING:
            logging.lastResort.handle(record)


def _message_file(folder: Path) -> logging.Handler:
    rank = Ranks(group=False).rank
    path = folder / "nvdlfw_inspect_logs" / f"nvdlfw_inspect_globalrank-{rank}.log"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        handler = _MessageFile(path, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Name another log_dir.") from error
    handler.setFormatter(logging.Formatter("%(asctime)s - %(levelname)s - %(message)s"))
    _log.addHandler(handler)
    return handler
