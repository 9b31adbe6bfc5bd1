"""Makes calls of stored tensors: matches them to the model's inputs, and cuts them into samples."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from numgap.errors import InputError
from numgap.ir.inputs import Inputs
from numgap.loading.data.records import Arrays, StoredArray


class InputSlot(NamedTuple):
    """A tensor among the example inputs."""

    place: int
    name: str
    """Such as `batch.image`."""
    position: str
    """The same, with the argument's position for its name."""
    example: Tensor


class Fitter:
    def __init__(
        self, model: Any, example: Inputs, *, is_static: bool, takes_batches: bool
    ) -> None:
        """Unless `is_static`, samples may have other sizes than the example."""
        self._leaves, self._nesting = pytree.tree_flatten((example.args, example.kwargs))
        self._slots = slots_of(model, example)
        self._is_static, self._takes_batches = is_static, takes_batches
        self.unused: dict[str, None] = {}
        self.rows_repeated = 0

    def samples(self, record: Arrays) -> Iterator[tuple[str, Callable[[], Inputs]]]:
        arrays = self._matched(record)
        cuts = [self._cuts(record, *pair) for pair in zip(self._slots, arrays, strict=True)]
        counts = [
            array.shape[0] / len(slot.example) if own and isinstance(own[0], slice) else len(own)
            for slot, array, own in zip(self._slots, arrays, cuts, strict=True)
        ]
        if len(set(counts)) > 1:
            each = (f"{n:.10g} of {s.name}" for s, n in zip(self._slots, counts, strict=True))
            raise InputError(
                f"{record.name} holds unequal numbers of samples: {', '.join(each)}. "
                "Give each input a first dimension that counts the samples."
            )
        if cuts[0] and isinstance(cuts[0][-1], slice):
            self.rows_repeated += -arrays[0].shape[0] % len(self._slots[0].example)
        for indices in zip(*cuts, strict=True):
            name = record.name + _label(indices[0]) * (len(cuts[0]) > 1)
            yield name, functools.partial(self._call, name, arrays, indices)

    def _matched(self, record: Arrays) -> list[StoredArray]:
        keys = {key.strip().casefold(): key for key in record.arrays}
        names = [slot.name.casefold() for slot in self._slots]
        ways = [names, [slot.position.casefold() for slot in self._slots]]
        if len({name.partition(".")[0] for name in names}) == 1:
            # One nested argument may be stored without its own name.
            ways.append([name.partition(".")[2] for name in names])
        if all(key.partition(".")[0].isdecimal() for key in keys) or len(keys) == len(names) == 1:
            ways.append(list(keys)[: len(names)])
        fitting = (way for way in ways if len(way) == len(names) and set(way) <= keys.keys())
        if not names or (way := next(fitting, None)) is None:
            raise InputError(
                f"{record.name} holds {', '.join(record.arrays) or 'no arrays'}, and the model "
                f"takes {', '.join(slot.name for slot in self._slots) or 'no tensor'}. Store each "
                "input under its name, or all of them in order without names."
            )
        self.unused |= dict.fromkeys(keys[key] for key in keys if key not in way)
        return [record.arrays[keys[key]] for key in way]

    def _cuts(self, record: Arrays, slot: InputSlot, array: StoredArray) -> list[Any]:
        """Returns the index of each sample in the array."""
        shape, wanted = array.shape, tuple(slot.example.shape)
        cuts: list[Any]
        if len(shape) == len(wanted) + 1:
            cuts, each = list(range(shape[0])), shape[1:]
        elif len(shape) == len(wanted) - 1 and wanted[0] == 1:
            cuts, each = [...], (1, *shape)
        elif len(shape) != len(wanted):
            cuts, each = [], shape
        elif not shape or not wanted[0] or (record.is_one_call and self._takes_batches):
            cuts, each = [...], shape
        else:
            rows, size = shape[0], wanted[0]
            cuts = [slice(start, min(start + size, rows)) for start in range(0, rows, size)]
            each = (size, *shape[1:])
            if 0 < rows < size and not self._is_static:
                cuts = [...]
        if len(each) != len(wanted) or (self._is_static and each != wanted):
            varying = ", or say in dynamic_shapes() which sizes vary" * (len(each) == len(wanted))
            raise InputError(
                f"In {record.name}, {slot.name} has the shape {list(shape)}, and the model's "
                f"example {list(wanted)}. Store samples of the example's shape{varying}."
            )
        return cuts

    def _call(self, name: str, arrays: list[StoredArray], indices: tuple[Any, ...]) -> Inputs:
        leaves = list(self._leaves)
        for slot, array, index in zip(self._slots, arrays, indices, strict=True):
            stored = array.read(index)
            if isinstance(index, slice) and len(stored) < len(slot.example):
                # The last rows are repeated to fill their batch, so that none goes unchecked.
                stored = stored[torch.arange(len(slot.example)) % len(stored)]
            leaves[slot.place] = _like_example(name, slot, stored)
        return Inputs(*pytree.tree_unflatten(leaves, self._nesting))


def slots_of(model: Any, inputs: Inputs) -> list[InputSlot]:
    parameters = _parameter_names(model)
    names = [*parameters, *(f"arg{n}" for n in range(len(parameters), len(inputs.args)))]
    slots = []
    try:
        paths = pytree.tree_flatten_with_path((inputs.args, inputs.kwargs))[0]
    except ValueError:
        # A class of the user's has no names for its parts.
        return []
    for place, ((_, first, *inner), leaf) in enumerate(paths):
        key = _key(first)
        position = (
            key if isinstance(key, int) else len(inputs.args) + list(inputs.kwargs).index(key)
        )
        rest = "".join(f".{_key(entry)}" for entry in inner)
        if isinstance(leaf, Tensor):
            name = names[key] if isinstance(key, int) else key
            slots.append(InputSlot(place, f"{name}{rest}", f"{position}{rest}", leaf))
    return slots


def padding_of(model: Any, inputs: Inputs) -> Tensor | None:
    """Returns the call's `attention_mask` as booleans, if it marks any position as padding."""
    for slot in slots_of(model, inputs):
        mask = slot.example
        if slot.name.rpartition(".")[2] == "attention_mask" and mask.dim() == 2:
            # An additive mask has zeros where it keeps.
            is_binary = ((mask == 0) | (mask == 1)).all()
            return mask.bool().cpu() if is_binary and mask.any() and not mask.all() else None
    return None


def _key(entry: Any) -> Any:
    return next(getattr(entry, name) for name in ("idx", "key", "name") if hasattr(entry, name))


def _parameter_names(model: Any) -> list[str]:
    if isinstance(model, torch.export.ExportedProgram):
        signature = next((entry.signature for entry in model.module_call_graph), None)
        return list((signature and signature.forward_arg_names) or ())
    try:
        parameters = inspect.signature(getattr(model, "_orig_mod", model).forward).parameters
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]


def _label(index: Any) -> str:
    if not isinstance(index, slice):
        return f"[{index}]"
    return f"[{index.start}]" if index.stop == index.start + 1 else f"[{index.start}:{index.stop}]"


def _like_example(name: str, slot: InputSlot, stored: Tensor) -> Tensor:
    example = slot.example
    stored = stored[None] if stored.dim() < example.dim() else stored
    if stored.dtype == torch.uint8 and example.is_floating_point():
        raise InputError(
            f"In {name}, {slot.name} holds bytes, such as raw pixels, and the model takes "
            f"{example.dtype}. Store the values as they are after your preprocessing."
        )
    cast = stored.to(example.dtype)
    if example.is_floating_point() or example.is_complex():
        is_kept = stored.is_complex() <= cast.is_complex() and cast.isinf().equal(stored.isinf())
    else:
        is_kept = cast.double().equal(stored.double())
    if not is_kept:
        raise InputError(
            f"In {name}, {slot.name} has values of {stored.dtype} that the model's {example.dtype} "
            "cannot hold. Check that it is the right array."
        )
    # A runtime reads memory in the order that the example had.
    order = example.dim_order()
    tensor = torch.empty_permuted(cast.shape, order, dtype=cast.dtype, device=example.device)
    return tensor.copy_(cast)
