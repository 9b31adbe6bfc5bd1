"""Runs the float model once, to learn which calls it makes and what those in a span read."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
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
from numgap.passes.keep_fp32.region import written_operands
from numgap.passes.keep_fp32.unrounded_values import storage_of, tensors_among


class RegionSurvey(CallCounter):
    def __init__(self, places: Collection[tuple[str, str, int]]) -> None:
        super().__init__()
        self.calls: list[FunctionCall] = []
        self.scopes: set[str] = set()
        """The modules that make calls in the span, and those that carry values between them."""
        self.weights: dict[str, set[str]] = defaultdict(set)
        """By module: the parameters and buffers that its calls in the span read."""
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
