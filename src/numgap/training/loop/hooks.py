"""The hooks that are set for the whole process while any watcher is open.

PyTorch has hooks for optimizers. It has none for a backward pass, clipping or a loss scaler, so
their functions are wrapped.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch._dynamo.eval_frame import skip_code
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from numgap.training.nan.node_places import NodePlaces
from numgap.training.nan.records import is_models_file
from numgap.training.taps.autograd_graph import MOVERS


class LoopListener(Protocol):
    places: NodePlaces | None
    """Where to note the line that makes each autograd node, if that is wanted."""

    def backward_pass(
        self, roots: Sequence[Any], accumulates: bool
    ) -> contextlib.AbstractContextManager[object]: ...

    def before_update(self, optimizer: Optimizer) -> None: ...

    def after_update(self, optimizer: Optimizer) -> None: ...

    def gradients_clipped(self, parameters: Sequence[Tensor], limit: float, norm: Any) -> None: ...

    def loss_scaled(self, scaler: Any, loss: Any, scaled: Any) -> None: ...

    def scaler_updated(self, scaler: Any) -> None: ...


# A watcher that is never closed must not keep its model alive.
_listeners: list[weakref.ref[LoopListener]] = []
_undo = contextlib.ExitStack()
# The last is the only one of the movers that can spoil a loss.
_UNBLAMED = {"AccumulateGrad", *MOVERS} - {"NllLossBackward0"}
_line_threads: set[int] = set()


def listen(listener: LoopListener) -> None:
    if not _listeners:
        _install()
    _listeners.append(weakref.ref(listener))
    _start_noting_lines()


def stop_listening(listener: LoopListener) -> None:
    _listeners[:] = [each for each in _listeners if each() not in (listener, None)]
    if not _listeners:
        _undo.close()
        _stop_noting_lines()


def _living() -> list[LoopListener]:
    return [listener for each in _listeners if (listener := each()) is not None]


def _install() -> None:
    _undo.callback(register_optimizer_step_pre_hook(_before_step).remove)
    _undo.callback(register_optimizer_step_post_hook(_after_step).remove)
    _wrap(torch.autograd, "_engine_run_backward", _watched_engine)
    _wrap(torch.nn.utils.clip_grad, "_clip_grads_with_norm_", _watched_clipping)
    _wrap(torch.nn.utils, "clip_grads_with_norm_", _watched_clipping)
    for kind in _with_subclasses(torch.amp.GradScaler):
        for name, wrapper in (("scale", _watched_scale), ("update", _watched_update)):
            if name in vars(kind):
                _wrap(kind, name, wrapper)


def _with_subclasses(kind: Any) -> Iterator[type]:
    yield kind
    for child in kind.__subclasses__():
        yield from _with_subclasses(child)


def _wrap(owner: object, name: str, wrapper: Callable[[Any], Any]) -> None:
    original = getattr(owner, name)
    wrapped = functools.wraps(original)(wrapper(original))
    setattr(owner, name, wrapped)

    def unwrap() -> None:
        # If another library has wrapped it since, ours stays inside, with nobody listening.
        if getattr(owner, name) is wrapped:
            setattr(owner, name, original)

    _undo.callback(unwrap)


def _watched_engine(engine: Callable[..., Any]) -> Callable[..., Any]:
    def run_backward(roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        passes = _passes(roots, kwargs.get("accumulate_grad", False))
        try:
            return engine(roots, *args, **kwargs)
        finally:
            _end(passes)

    # Dynamo leaves this frame alone, and still compiles what the backward pass calls.
    skip_code(run_backward.__code__)
    return run_backward


@torch.compiler.disable
def _passes(roots: Sequence[Any], accumulates: bool) -> contextlib.ExitStack[Any]:
    stack = contextlib.ExitStack()
    if not (torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()):
        for listener in _living():
            stack.enter_context(listener.backward_pass(roots, accumulates))
    return stack


@torch.compiler.disable
def _end(passes: contextlib.ExitStack[Any]) -> None:
    passes.close()


def _watched_clipping(clip: Callable[..., Any]) -> Callable[..., Any]:
    def watched(parameters: Any, max_norm: float, total_norm: Any, *rest: Any, **named: Any) -> Any:
        if not torch.compiler.is_compiling():
            parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
            _tell_of_clipping(parameters, max_norm, total_norm)
        return clip(parameters, max_norm, total_norm, *rest, **named)

    return watched


@torch.compiler.disable
def _tell_of_clipping(parameters: Sequence[Tensor], limit: float, norm: Any) -> None:
    for listener in _living():
        listener.gradients_clipped(parameters, limit, norm)


def _watched_scale(scale: Callable[..., Any]) -> Callable[..., Any]:
    def watched(scaler: Any, outputs: Tensor) -> Any:
        scaled = scale(scaler, outputs)
        if not torch.compiler.is_compiling():
            _tell_of_scaling(scaler, outputs, scaled)
        return scaled

    return watched


def _watched_update(update: Callable[..., Any]) -> Callable[..., Any]:
    def watched(scaler: Any, *args: Any, **kwargs: Any) -> Any:
        result = update(scaler, *args, **kwargs)
        if not torch.compiler.is_compiling():
            _tell_of_update(scaler)
        return result

    return watched


@torch.compiler.disable
def _tell_of_scaling(scaler: Any, loss: Any, scaled: Any) -> None:
    for listener in _living():
        listener.loss_scaled(scaler, loss, scaled)


@torch.compiler.disable
def _tell_of_update(scaler: Any) -> None:
    for listener in _living():
        listener.scaler_updated(scaler)


@torch.compiler.disable
def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """A closure runs the backward pass inside the step, so the gradients exist only after it."""
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    waiting = _living()

    @torch.compiler.disable
    def tell() -> None:
        while waiting:
            waiting.pop(0).before_update(optimizer)

    if not callable(closure):
        tell()
        return None

    @functools.wraps(closure, updated=())
    def watched(*given: Any, **named: Any) -> Any:
        loss = closure(*given, **named)
        tell()
        return loss

    if len(args) > 1:
        return (args[0], watched, *args[2:]), kwargs
    return args, kwargs | {"closure": watched}


@torch.compiler.disable
def _after_step(optimizer: Optimizer, *_: object) -> None:
    for listener in _living():
        listener.after_update(optimizer)


def _note_line(node: Any) -> None:
    if type(node).__name__ in _UNBLAMED:
        return
    frame: Any = sys._getframe(1)
    while frame and not (
        is_models_file(frame.f_code.co_filename) and frame.f_code.co_name != "__call__"
    ):
        frame = frame.f_back
    for each in _listeners if frame else ():
        if (listener := each()) and listener.places:
            listener.places.note_line(node._sequence_nr(), frame.f_code.co_filename, frame.f_lineno)


def _start_noting_lines() -> None:
    """Older releases of torch lack the hook. A report then gives the line that calls the layer."""
    thread = threading.get_ident()
    if thread not in _line_threads and hasattr(torch.autograd.graph, "node_creation_hook"):
        _line_threads.add(thread)
        torch._C._autograd._push_node_creation_hook(_note_line)


@atexit.register
def _stop_noting_lines() -> None:
    if (thread := threading.get_ident()) in _line_threads:
        _line_threads.remove(thread)
        torch._C._autograd._pop_node_creation_hook()


# Between two graphs Dynamo would compile this hook, and what it calls.
set_code_exec_strategy(
    _note_line.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
)
