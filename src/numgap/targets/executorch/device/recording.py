"""Reads what a device recorded for one program: raw files, or an ETDump with its buffer."""

from __future__ import annotations

import json
from pathlib import Path

from numgap.errors import InputError
from numgap.formats.executorch.debug_buffer import DebugBuffer
from numgap.formats.executorch.etdump import Logged, LoggedTensor, read_dump
from numgap.formats.files import ETDUMP, map_file, reading


def find_recording(folder: Path, program: str) -> DeviceOutputs | None:
    dump = folder / f"{program}.etdump"
    has_files = any(folder.glob(f"{program}-*-*.bin"))
    if dump.exists() and has_files:
        raise InputError(
            f"{folder} has both {dump.name} and raw outputs of {program}.pte. Remove the older."
        )
    if dump.exists():
        return _Dumped(dump, dump.with_suffix(".buffer"))
    return _RawFiles(folder / program) if has_files else None


class _RawFiles:
    def __init__(self, base: Path) -> None:
        self._base = base

    def read(self, sample: int, output: int) -> bytes:
        """Return the tensor's elements in memory order."""
        path = Path(self.place(sample, output))
        try:
            return path.read_bytes()
        except FileNotFoundError as error:
            raise InputError(
                f"There is no {path}, so the run did not finish or was of another build. Run this "
                f"folder's {self._base.name}.pte on every sample, and copy all of its files back."
            ) from error
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Copy it again.") from error

    def number(self, sample: int, output: int) -> float | None:
        """Return an output that is a number, if it was recorded."""
        try:
            value = json.loads(Path(self.place(sample, output)).with_suffix(".json").read_bytes())
        except (OSError, ValueError, RecursionError):
            return None
        return value if isinstance(value, int | float) else None

    def place(self, sample: int, output: int) -> str:
        """Say where an output is, for a message."""
        return f"{self._base}-{sample}-{output}.bin"


class _Dumped:
    def __init__(self, path: Path, buffer: Path) -> None:
        self._path = path
        data = map_file(path, ETDUMP)
        with reading(path, ETDUMP, data[:64]):
            dump = read_dump(data)
        runs = (
            [dump.value(e) for e in range(first, stop) if dump.keys[dump.key[e]].type == "output"]
            for first, stop in zip(dump.bounds, dump.bounds[1:], strict=False)
        )
        self._runs: list[list[Logged]] = [run for run in runs if run]
        if not self._runs:
            raise InputError(
                f"{path} holds no outputs. Give the tracer a debug buffer and the debug level "
                "kProgramOutputs, or write raw outputs."
            )
        self._buffer = DebugBuffer(buffer)

    def read(self, sample: int, output: int) -> bytes:
        logged = self._logged(sample, output)
        if not isinstance(logged, LoggedTensor) or (logged.size and logged.offset < 0):
            raise InputError(
                f"{self._path} lacks output {output} of sample {sample}, so the run did not finish "
                "or was of another build. Run this folder's program on every sample."
            )
        if logged.size and logged.offset + logged.size > self._buffer.size:
            raise InputError(f"{self._buffer.path} is cut short, or another run's. Copy it again.")
        return self._buffer.read(logged)

    def number(self, sample: int, output: int) -> float | None:
        logged = self._logged(sample, output)
        return logged if isinstance(logged, int | float) else None

    def _logged(self, sample: int, output: int) -> Logged | None:
        run = self._runs[sample] if sample < len(self._runs) else []
        return run[output] if output < len(run) else None

    def place(self, sample: int, output: int) -> str:
        return f"Output {output} of sample {sample} in {self._path} with {self._buffer.path.name}"


DeviceOutputs = _RawFiles | _Dumped
