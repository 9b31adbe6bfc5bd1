"""The child process: loads one program and feeds it the samples in order."""

import contextlib
import importlib
from pathlib import Path
from typing import Any

import torch
from executorch.extension.pybindings import portable_lib
from executorch.runtime import Runtime

from numgap.targets.child import Announce, serve


def _run(request: dict[str, Any], announce: Announce) -> None:
    announce("load", None)
    for library in request["libraries"]:
        torch.ops.load_library(library)
    if request["data"]:
        # In ExecuTorch 1.4, only this loader takes a separate file of weights.
        forward = portable_lib._load_for_executorch(request["program"], request["data"]).forward
    else:
        program = Runtime.get().load_program(Path(request["program"]))
        forward = program.load_method("forward").execute
    calls = []
    for index, sample in enumerate(torch.load(request["inputs"], weights_only=True)):
        announce("run", index)
        outputs = forward(sample)
        # The next call reuses the outputs' memory.
        calls.append([o.clone() if isinstance(o, torch.Tensor) else o for o in outputs])
    torch.save(calls, request["outputs"])


if __name__ == "__main__":
    # Registers the kernels for quantized operators that no delegate takes.
    with contextlib.suppress(ImportError):
        importlib.import_module("executorch.kernels.quantized")
    serve(_run)
