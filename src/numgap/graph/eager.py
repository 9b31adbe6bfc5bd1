"""Runs a copy of the user's model in eager mode, and can watch it do so."""

from __future__ import annotations

import contextlib
import itertools
import random
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy
import torch
from torch.utils import _pytree as pytree

from numgap.errors import InputError, summarize
from numgap.graph.export import copy_model, place_of
from numgap.graph.reference import as_output
from numgap.numerics.metrics import identical
from numgap.results.inputs import Inputs
from numgap.results.objects import opened
from numgap.results.provenance import SourceLine
from numgap.results.stack_frames import is_users_file


def run_eager(
    model: torch.nn.Module, samples: Sequence[Inputs], *, share_parameters: bool = False
) -> list[list[Any]]:
    """The flattened outputs of each call."""
    before = _other_generators()
    outputs = _run(model, samples, share_parameters)
    # Some models draw such a number in eval mode too, and then do not use it.
    if _other_generators() != before:
        again = _run(model, samples, share_parameters)
        if not all(map(identical, itertools.chain(*outputs), itertools.chain(*again))):
            raise _random_error(model)
    return outputs


def _other_generators() -> object:
    _, keys, *position = numpy.random.get_state()
    return random.getstate(), numpy.asarray(keys).tobytes(), position


def _random_error(model: torch.nn.Module) -> InputError:
    advice = "Call model.eval()" if model.training else "Pass the noise in as an input"
    return InputError(f"The model draws random numbers, so no two runs can be compared. {advice}.")


def _run(
    model: torch.nn.Module, samples: Sequence[Inputs], share_parameters: bool
) -> list[list[Any]]:
    private = copy_model(model, share_parameters=share_parameters)
    outputs = []
    for index, sample in enumerate(samples):
        with torch.random.fork_rng(devices=[]):
            before = torch.get_rng_state()
            outputs.append(_call(private, sample, index))
            if not before.equal(torch.get_rng_state()):
                raise _random_error(model)
    return outputs


@contextlib.contextmanager
def plain_attention() -> Iterator[None]:
    """Without the attention layers' fast path: one operator that treats padding differently."""
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)


@dataclass
class Watched:
    """One call of the model."""

    lines: list[tuple[SourceLine, str]] = field(default_factory=list)
    """Each line that ran outside torch, with the module that was running."""
    results: list[tuple[str, torch.Tensor]] = field(default_factory=list)
    """Each module's first tensor result, in the order in which they finished."""
    changed: dict[str, list[str]] = field(default_factory=dict)
    """By module: the Python attributes that this call or an earlier one reassigned."""


def watch_last_call(model: torch.nn.Module, samples: Sequence[Inputs]) -> Watched:
    private = copy_model(model, share_parameters=False)
    paths = {module: path for path, module in private.named_modules()}
    initial = {module: dict(vars(module)) for module in paths}
    for index, sample in enumerate(samples[:-1]):
        _call(private, sample, index)
    watched = Watched()
    running: list[str] = []

    def leave(module: torch.nn.Module, args: Any, result: Any) -> None:
        running.pop()
        tensors = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        watched.results += [(paths[module], tensor.clone()) for tensor in tensors[:1]]

    def trace(frame: FrameType, event: str, argument: Any) -> Any:
        if not running or not is_users_file(frame.f_code.co_filename):
            return None
        if event == "line":
            line = SourceLine(frame.f_code.co_filename, frame.f_lineno)
            watched.lines.append((line, running[-1]))
        return trace

    for module in paths:
        module.register_forward_pre_hook(lambda module, args: running.append(paths[module]))
        module.register_forward_hook(leave)
    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        _call(private, samples[-1], len(samples) - 1)
    finally:
        sys.settrace(previous)
    for module, attributes in initial.items():
        if names := [k for k, v in vars(module).items() if attributes.get(k) is not v]:
            watched.changed[paths[module]] = names
    return watched


def uncompiled() -> contextlib.AbstractContextManager[Any]:
    """Parts that the user has compiled run in eager mode too."""
    is_in_use = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_in_use else contextlib.nullcontext()


def _call(model: torch.nn.Module, sample: Inputs, index: int) -> list[Any]:
    args, kwargs = sample.copy()
    try:
        with torch.no_grad(), plain_attention():
            result = model(*args, **kwargs)
    except Exception as error:
        raise InputError(
            f"The model fails in eager mode on sample {index}{place_of(error)}: "
            f"{summarize(error)}\nCheck that the inputs fit the model."
        ) from error
    # A result may be a view of a buffer that the next call changes.
    return [as_output(leaf).clone() for leaf in pytree.tree_leaves(opened(result))]
