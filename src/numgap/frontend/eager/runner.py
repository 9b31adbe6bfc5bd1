"""Runs a copy of the user's model in eager mode."""

from __future__ import annotations

import contextlib
import itertools
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy
import torch
from torch.utils import _pytree as pytree

from numgap.errors import InputError, summarize
from numgap.frontend.backward.step import GradientPass
from numgap.frontend.eager.line_tracing import watching
from numgap.frontend.export.exporter import copy_model, place_of
from numgap.ir.containers import opened
from numgap.ir.graph import as_output
from numgap.ir.inputs import Inputs
from numgap.ir.store import keep
from numgap.numerics.metrics import identical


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
            raise _random_error(model, samples, _other_generators)
    return outputs


def run_steps(
    model: torch.nn.Module, samples: Sequence[Inputs], backward: GradientPass
) -> list[list[Any]]:
    """The flattened outputs of each call, and then its gradients. Random numbers are seeded."""
    private, calls = copy_model(model, share_parameters=False), []
    for index, sample in enumerate(samples):
        with _failing_on(index):
            result, gradients = backward.run(private, sample.copy(), index)
        leaves = pytree.tree_leaves(opened(result))
        calls.append([keep(as_output(x).detach(), copy=True) for x in (*leaves, *gradients)])
    return calls


def _other_generators() -> object:
    _, keys, *position = numpy.random.get_state()
    return random.getstate(), numpy.asarray(keys).tobytes(), position


def _torch_generator() -> object:
    return torch.get_rng_state().numpy().tobytes()


def _random_error(
    model: torch.nn.Module, samples: Sequence[Inputs], generator: Callable[[], object]
) -> InputError:
    private = copy_model(model, share_parameters=False)
    with torch.random.fork_rng(devices=[]), watching(private, generator) as watched:
        for index, sample in enumerate(samples):
            call_model(private, sample, index)
    line, module = watched.first_change or (None, "")
    place = (f" in the module {module}" if module else "") + (
        f" at {line.file}:{line.line}" if line else ""
    )
    advice = (
        "Call model.eval()"
        if model.get_submodule(module).training
        else "eval() does not stop that: make it depend on self.training, or pass the noise in"
    )
    return InputError(
        f"The model draws random numbers{place}, so no two runs can be compared. {advice}."
    )


def _run(
    model: torch.nn.Module, samples: Sequence[Inputs], share_parameters: bool
) -> list[list[Any]]:
    private = copy_model(model, share_parameters=share_parameters)
    outputs = []
    for index, sample in enumerate(samples):
        with torch.random.fork_rng(devices=[]):
            before = _torch_generator()
            outputs.append(call_model(private, sample, index))
            if before != _torch_generator():
                raise _random_error(model, samples[: index + 1], _torch_generator)
    return outputs


@contextlib.contextmanager
def plain_attention() -> Iterator[None]:
    """Switches off the attention layers' fast path, which treats padding differently."""
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)


def uncompiled() -> contextlib.AbstractContextManager[Any]:
    """Makes the parts that the user has compiled run in eager mode too."""
    is_in_use = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_in_use else contextlib.nullcontext()


@contextlib.contextmanager
def _failing_on(index: int) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"The model fails in eager mode on sample {index}{place_of(error)}: "
            f"{summarize(error)}\nCheck that the inputs fit the model."
        ) from error


def call_model(model: torch.nn.Module, sample: Inputs, index: int) -> list[Any]:
    """The flattened outputs of one call of the model itself, so give it a copy."""
    args, kwargs = sample.copy()
    with _failing_on(index), torch.no_grad():
        result = model(*args, **kwargs)
    # A result may be a view of a buffer that the next call changes.
    return [as_output(leaf).clone() for leaf in pytree.tree_leaves(opened(result))]
