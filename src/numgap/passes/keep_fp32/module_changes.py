"""Applies a recipe to the module itself, for the targets that export nothing."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from numgap.errors import InputError, summarize
from numgap.frontend.eager.module_calls import (
    CallCounter,
    FunctionCall,
    ModuleFrame,
    followed,
    wrap_forward,
    wrappable_modules,
)
from numgap.frontend.eager.runner import plain_attention, uncompiled
from numgap.frontend.export.exporter import buffers_restored, copy_model, place_of
from numgap.ir.inputs import Inputs
from numgap.passes.base import Contract, Pass
from numgap.passes.keep_fp32.region import Scope, in_scope, written_operands
from numgap.passes.keep_fp32.unrounded_values import OriginalWeight, storage_of, tensors_among
from numgap.results.recipe import ON_MODULE, Change, misfit, require_addresses


@dataclass
class ModuleChanges(Pass[torch.nn.Module]):
    """Returns a copy of the float model whose changes survive copying, casting and compiling.

    Its parameters share their memory with the model's, unless a call writes to one.
    """

    contract = Contract.EXACT
    changes: Sequence[Change]
    samples: list[Inputs]

    def requires(self, module: torch.nn.Module) -> None:
        known = wrappable_modules(module)
        for change in self.changes:
            if change.action not in ON_MODULE:
                raise misfit(f"{change.action} applies to an exported model, and not to a module")
            if change.module not in known:
                raise misfit(
                    f"it changes the module {change.module}, which this model does not have"
                )

    def apply(self, module: torch.nn.Module) -> torch.nn.Module:
        widened = [change for change in self.changes if change.action == "keep_fp32"]
        places = frozenset((op.module, op.op, op.nth) for change in widened for op in change.ops)
        survey = RegionSurvey(places)
        survey.run(module, self.samples)
        require_addresses(widened, {call.address for call in survey.calls})
        can_share = survey.written.isdisjoint(dict(module.named_parameters()))
        changed = copy_model(module, share_parameters=can_share)
        parts = wrappable_modules(changed)
        for path, part in parts.items() if places else ():
            if path in survey.scopes:
                weights = _kept(changed, sorted(survey.weights[path] - survey.written))
                wrap_forward(part, in_scope, Scope(path, places, weights))
            else:
                wrap_forward(part, followed, path)
        for path in {change.module for change in self.changes if change.action == "run_eagerly"}:
            wrap_forward(parts[path], _uncompiled if path else _own_code_uncompiled)
        return changed


class RegionSurvey(CallCounter):
    """Runs the float model, to learn which calls it makes and what those in the region read."""

    def __init__(self, places: Collection[tuple[str, str, int]]) -> None:
        super().__init__()
        self.calls: list[FunctionCall] = []
        self.scopes: set[str] = set()
        """The modules that make calls in the region, and those that carry values between them."""
        self.weights: dict[str, set[str]] = defaultdict(set)
        """By module: the parameters and buffers that its calls in the region read."""
        self.written: set[str] = set()
        """The parameters and buffers that the model writes to."""
        self._places = places
        self._slots = WeakIdKeyDictionary()
        self._makers = WeakIdKeyDictionary()

    def run(self, model: torch.nn.Module, samples: Sequence[Inputs]) -> None:
        private = copy_model(model, share_parameters=False)
        for path, module in wrappable_modules(private).items():
            wrap_forward(module, followed, path)
        # Casting a model unties buffers that modules share.
        buffers = dict(private.named_buffers(remove_duplicate=False))
        for name, tensor in itertools.chain(private.named_parameters(), buffers.items()):
            if tensor.dtype is torch.float32 and (storage := storage_of(tensor)) is not None:
                self._slots.setdefault(storage, []).append(name)
        with buffers_restored(model), uncompiled(), torch.random.fork_rng([]), self.opened():
            for number, sample in enumerate(samples):
                _feed(private, sample, number)
        now = dict(private.named_buffers(remove_duplicate=False))
        self.written |= {name for name, buffer in buffers.items() if now.get(name) is not buffer}

    def call(self, call: FunctionCall, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.calls.append(call)
        for storage in _storages(written_operands(function, args, kwargs)):
            self.written.update(self._slots.get(storage, ()))
        result = function(*args, **kwargs)
        if call.place in self._places:
            self.scopes.add(call.frame.module)
            for storage in _storages((args, kwargs)):
                self.weights[call.frame.module].update(self._slots.get(storage, ()))
                self._connect(self._makers.get(storage, ()))
            for storage in _storages((result, written_operands(function, args, kwargs))):
                self._makers[storage] = tuple(self.frames)
        return result

    def _connect(self, makers: Sequence[ModuleFrame]) -> None:
        shared = [frame for frame, own in zip(makers, self.frames, strict=False) if frame is own]
        self.scopes.update(frame.module for frame in shared[-1:])


def _feed(model: torch.nn.Module, sample: Inputs, number: int) -> None:
    args, kwargs = sample.copy()
    try:
        with torch.no_grad(), plain_attention():
            model(*args, **kwargs)
    except Exception as error:
        raise InputError(
            f"The model fails in eager mode on sample {number}{place_of(error)}: "
            f"{summarize(error)}\nGive the float model, and inputs that fit it."
        ) from error


def _storages(values: Any) -> list[torch.UntypedStorage]:
    return [storage for storage in map(storage_of, tensors_among(values)) if storage is not None]


def _kept(model: torch.nn.Module, paths: Sequence[str]) -> tuple[OriginalWeight, ...]:
    parts = (path.rpartition(".") for path in paths)
    weights = tuple(OriginalWeight(model.get_submodule(owner), name) for owner, _, name in parts)
    for weight in weights:
        weight.keep()
    return weights


@torch.compiler.disable
def _uncompiled(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


@torch.compiler.disable(recursive=False)
def _own_code_uncompiled(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs `forward` without compiling it.

    The functions and modules that it calls are still compiled.
    """
    return torch.compiler.disable(forward, recursive=False)(*args, **kwargs)
