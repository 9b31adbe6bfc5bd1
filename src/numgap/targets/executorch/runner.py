"""The child process: loads one program and feeds it the samples in order."""

import contextlib
import functools
import importlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from executorch.extension.pybindings import portable_lib
from executorch.runtime import Runtime

from numgap.targets.child import Announce, serve
from numgap.targets.stopwatch import median_seconds
from numgap.targets.tensor_file import write_values

_FEWEST_RUNS, _MOST_RUNS, _PROFILE_SECONDS = 3, 21, 3


def run(request: dict[str, Any], announce: Announce) -> Any:
    announce("load", None)
    for library in request["libraries"]:
        torch.ops.load_library(library)
    if "etdump" in request:
        _profile(request, announce)
        return None
    if not request.get("stays_loaded"):
        _kept.cache_clear()
    forward = (_kept if request.get("stays_loaded") else _load)(request["program"], request["data"])
    samples, calls = torch.load(request["inputs"], weights_only=True), []
    if "timed" in request:
        announce("run", 0)
        return median_seconds(forward, lambda: _copies(samples[0]))
    (outputs := Path(request["outputs"])).touch()
    with outputs.open("r+b") as file:
        for index, sample in enumerate(samples):
            announce("run", index)
            # Uncopied outputs are valid only until the next call.
            calls.append(write_values(file, forward(sample, clone_outputs=False)))
    return calls


def _load(program: str, data: str | None) -> Any:
    if data:
        # In ExecuTorch 1.4, only this loader takes a separate file of weights.
        return portable_lib._load_for_executorch(program, data).forward
    verification = portable_lib.Verification.InternalConsistency
    loaded = portable_lib._load_program(program, program_verification=verification)
    return functools.partial(_execute, loaded, loaded.load_method("forward"))


def _execute(program: Any, method: Any, sample: list[Any], clone_outputs: bool = True) -> Any:
    """`program` is unused, but must outlive its method."""
    return method(sample, clone_outputs=clone_outputs)


# Holds the plain program and the probed one between the parts of a data set.
_kept = functools.lru_cache(maxsize=2)(_load)


def _copies(values: list[Any]) -> list[Any]:
    return [value.clone() if isinstance(value, torch.Tensor) else value for value in values]


def _profile(request: dict[str, Any], announce: Announce) -> None:
    etdump, data = request["etdump"], {"data_path": request["data"]} if request["data"] else {}
    program = Runtime.get().load_program(Path(request["program"]), enable_etdump=True, **data)
    method = program.load_method("forward")
    [sample] = torch.load(request["inputs"], weights_only=True)
    end = time.monotonic() + _PROFILE_SECONDS
    for count in range(1, _MOST_RUNS + 1):
        announce("run", 0)
        # The model may write to its inputs.
        method.execute(_copies(sample))
        if count >= _FEWEST_RUNS and time.monotonic() > end:
            break
    program.write_etdump_result_to_file(etdump, f"{etdump}.buffer")
    if not Path(etdump).exists():
        raise RuntimeError("this build of ExecuTorch has no event tracer")


def main(handle: Callable[[dict[str, Any], Announce], Any]) -> None:
    # Registers the kernels for quantized operators that no delegate takes.
    with contextlib.suppress(ImportError):
        importlib.import_module("executorch.kernels.quantized")
    serve(handle)


if __name__ == "__main__":
    main(run)
