"""Passes a child process's results to its parent in one file, which the parent maps.

Neither side copies the tensors. The writer needs no torch.
"""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

_ALIGNMENT = 64


def write_values(file: BinaryIO, values: Iterable[Any]) -> list[Any]:
    """Append NumPy arrays or dense torch tensors, and return JSON that describes each value."""
    entries = []
    for value in values:
        if hasattr(value, "as_strided"):
            import torch

            strides, data = value.stride(), value.as_strided([value.numel()], [1]).view(torch.uint8)
        elif hasattr(value, "dtype"):
            strides, data = None, value.ravel().view("uint8")
        else:
            entries.append(value)
            continue
        file.write(bytes(-file.tell() % _ALIGNMENT))
        dtype, span = (
            str(value.dtype).removeprefix("torch."),
            (file.tell(), file.tell() + len(data)),
        )
        entries.append({"dtype": dtype, "shape": value.shape, "strides": strides, "span": span})
        file.write(data if strides is None else data.numpy())
    return entries


def map_values(path: Path, calls: list[list[Any]], *, borrows: bool = False) -> list[list[Any]]:
    """Map the values that `write_values` described. The file goes, unless it is borrowed."""
    import torch

    from numgap.ir.store import leave_in_place
    from numgap.storage.mapping import take_file

    data = take_file(path, borrows=borrows)

    def mapped(dtype: str, shape: list[int], strides: list[int] | None, span: list[int]) -> Any:
        if 0 in shape:
            return torch.empty(shape, dtype=getattr(torch, dtype))
        flat = torch.from_numpy(data[slice(*span)]).view(getattr(torch, dtype))
        leave_in_place([flat])
        return flat.view(shape) if strides is None else flat.as_strided(shape, strides)

    return [[mapped(**e) if isinstance(e, dict) else e for e in call] for call in calls]
