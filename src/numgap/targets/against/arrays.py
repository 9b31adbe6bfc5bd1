"""A folder of arrays that a port has dumped, with any names and in any order."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from numgap.errors import InputError
from numgap.ir.inputs import Inputs, flat_inputs
from numgap.ir.raw_trace import RawTrace, RawValue
from numgap.ir.store import keep
from numgap.loading.data.folders import files_in
from numgap.loading.data.spool import Spool
from numgap.loading.data.tensor_files import SUFFIXES, open_tensors
from numgap.numerics.float_formats import LOW_PRECISION, fits, format_name
from numgap.storage.scratch import scratch_folder
from numgap.targets.open import OpenTarget

# Each value fits float16 by chance once in 8,192 times.
_FEWEST_TELLING = 8


class ArrayFolder(OpenTarget):
    recorded_samples = (0,)

    def __init__(self, path: Path) -> None:
        self.label, self._path = str(path), path
        given = files_in(path) if path.is_dir() else [path]
        self._files = [file for file in given if file.suffix.lower() in SUFFIXES]
        if not self._files:
            raise InputError(
                f"The folder {path} has no arrays and no config.json. Save the other side's "
                "tensors there as .npy, .npz or .safetensors files."
            )

    def observe(self, samples: Sequence[Inputs]) -> Iterator[RawTrace]:
        if len(samples) > 1:
            raise InputError(
                f"{self.label} holds the tensors of one call, and the model has {len(samples)} "
                "samples. Give only the one that they were made from."
            )
        values = sorted(self._values(), key=lambda value: _natural(value.name))
        self._check_inputs(samples[0], values)
        # A port that stores some tensors in a format computes in it, whatever it dumps them in.
        formats = [value.precision for value in values if value.precision]
        for value in values if len(formats) > len(values) / 4 else ():
            value.precision = value.precision or formats[0]
        for value in values:
            # Some kernels sum in float16, and none in bfloat16.
            value.sums_widely = value.precision != "float16"
        yield RawTrace([], values, is_ordered=False)

    def _values(self) -> Iterator[RawValue]:
        with scratch_folder() as scratch, contextlib.closing(Spool()) as spool:
            for file in self._files:
                name = file.relative_to(self._path).as_posix() if file != self._path else file.name
                for record in open_tensors(file, name, scratch, spool):
                    for key, array in record.arrays.items():
                        tensor = keep(array.read(...))
                        label = record.name if file.suffix == ".npy" else f"{record.name}:{key}"
                        yield RawValue(label, tensor, precision=_precision(tensor))

    def _check_inputs(self, sample: Inputs, values: list[RawValue]) -> None:
        """Other tokens would look like a wrong embedding."""
        given = [t for t in flat_inputs(sample) if isinstance(t, Tensor) and _is_tokens(t)]
        stored = [
            (v.name, v.tensor) for v in values if v.tensor is not None and _is_tokens(v.tensor)
        ]
        for own in given[:1]:
            alike = [(name, t) for name, t in stored if t.squeeze().shape == own.squeeze().shape]
            if alike and not any(t.long().flatten().equal(own.long().flatten()) for _, t in alike):
                raise InputError(
                    f"{alike[0][0]} has the shape of the model's input and other numbers. Run both "
                    "sides on the same inputs, or take that file out if it is something else."
                )


def _is_tokens(tensor: Tensor) -> bool:
    """Whether it holds integers that are neither a mask nor positions."""
    if tensor.is_floating_point() or tensor.is_complex() or tensor.numel() < 2:
        return False
    return tensor.long().max() > 1 and bool((tensor.long().diff() != 1).any())  # type: ignore[return-value]


def _precision(tensor: Tensor) -> str | None:
    """NumPy has no bfloat16, so such tensors come as float32 with their last bits zero."""
    if tensor.dtype in LOW_PRECISION:
        return format_name(tensor.dtype)
    if not tensor.is_floating_point():
        return None
    some = tensor.flatten()[:: tensor.numel() // 4096 | 1].float()
    if some[some != some.round()].unique().numel() < _FEWEST_TELLING:
        return None
    formats = (torch.bfloat16, torch.float16)
    return next((format_name(dtype) for dtype in formats if fits(some, dtype).all()), None)


def _natural(name: str) -> list[object]:
    """Sorts `layer2` before `layer10`."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d{1,18})", name))]
