"""The child process: hands a program and its samples to the emulated runner."""

import struct
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import torch

from numgap.formats.executorch.raw_tensors import SCALAR_TYPES, tensor_from
from numgap.storage.scratch import scratch_folder
from numgap.targets.child import Announce, serve, tied
from numgap.targets.executorch.device.raw import dtype_name, to_bytes
from numgap.targets.tensor_file import write_values

# The kinds of value, as runner.cpp numbers them.
_NONE, _BOOL, _INT, _DOUBLE, _TENSOR = range(5)
_TYPE_NUMBERS = {name: number for number, (name, _) in reversed(SCALAR_TYPES.items())}


def run_emulated(
    command: Sequence[str],
    program: str,
    weights: str | None,
    samples: Sequence[Sequence[Any]],
    announce: Announce = lambda stage, sample: None,
) -> Iterator[list[Any]]:
    """Yields each sample's outputs."""
    with scratch_folder() as folder:
        inputs, outputs = folder / "inputs", folder / "outputs"
        with inputs.open("wb") as file:
            file.writelines(part for sample in samples for part in _encoded(sample))
        arguments = [program, str(inputs), str(outputs), *filter(None, [weights])]
        with subprocess.Popen(tied([*command, *arguments]), stdout=subprocess.PIPE) as runner:
            for line in (line for line in runner.stdout or () if line.startswith(b"call ")):
                announce("run", int(line.split()[1]))
        if runner.returncode:
            raise RuntimeError(f"the emulated runner ended with status {runner.returncode}")
        with outputs.open("rb") as results:
            for _ in samples:
                yield [_decoded(results) for _ in range(*_integers(results, 1))]


def _encoded(sample: Sequence[Any]) -> Iterator[bytes]:
    yield _packed(len(sample))
    for value in sample:
        if isinstance(value, torch.Tensor):
            order = range(value.dim()) if value.is_contiguous() else value.dim_order()
            data, kind = to_bytes(value, order), _TYPE_NUMBERS[dtype_name(value)]
            yield _packed(_TENSOR, kind, value.dim(), *value.shape, *order, len(data)) + data
        elif isinstance(value, float):
            yield _packed(_DOUBLE) + struct.pack("<d", value)
        elif isinstance(value, int):
            yield _packed(_BOOL if isinstance(value, bool) else _INT, value)
        else:
            yield _packed(_NONE)


def _decoded(file: BinaryIO) -> Any:
    [kind] = _integers(file, 1)
    if kind == _TENSOR:
        number, dims = _integers(file, 2)
        shape, order, [size] = _integers(file, dims), _integers(file, dims), _integers(file, 1)
        return tensor_from(file.read(size), SCALAR_TYPES[number][0], shape, order)
    if kind == _NONE:
        return None
    [value] = struct.unpack("<d" if kind == _DOUBLE else "<q", file.read(8))
    return bool(value) if kind == _BOOL else value


def _packed(*numbers: int) -> bytes:
    return struct.pack(f"<{len(numbers)}q", *numbers)


def _integers(file: BinaryIO, count: int) -> tuple[int, ...]:
    return struct.unpack(f"<{count}q", file.read(8 * count))


def _run(request: dict[str, Any], announce: Announce) -> Any:
    announce("load", None)
    samples = torch.load(request["inputs"], weights_only=True)
    calls = run_emulated(request["command"], request["program"], request["data"], samples, announce)
    with Path(request["outputs"]).open("wb") as file:
        return [write_values(file, outputs) for outputs in calls]


if __name__ == "__main__":
    serve(_run)
