"""Runs this folder's two programs on its inputs. It needs ExecuTorch, and not numgap.

The files in outputs/ are named and laid out as executor_runner's --output_file has them.
"""

import contextlib
import importlib
import json
import sys
from pathlib import Path
from typing import Any

import torch
from executorch.extension.pybindings import portable_lib
from executorch.runtime import Runtime

FOLDER = Path(__file__).resolve().parent


def read(path: Path, layout: dict[str, Any]) -> Any:
    if layout["dtype"] is None:
        return layout["value"]
    dtype, order, data = getattr(torch, layout["dtype"]), layout["dim_order"], path.read_bytes()
    flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
    stored = flat.view([layout["shape"][dim] for dim in order])
    return stored.permute([order.index(dim) for dim in range(len(order))])


def write(path: Path, tensor: torch.Tensor) -> None:
    stored = tensor.as_strided([tensor.numel()], [1])
    path.write_bytes(stored.view(torch.uint8).numpy().tobytes() if tensor.numel() else b"")


def run(name: str, manifest: dict[str, Any]) -> None:
    path = FOLDER / f"{name}.pte"
    if manifest["data"]:
        data = str(FOLDER / manifest["data"])
        forward = portable_lib._load_for_executorch(str(path), data).forward
    else:
        program = Runtime.get().load_program(path)
        forward = program.load_method("forward").execute
    for sample, call in enumerate(manifest["calls"]):
        layouts = enumerate(call["inputs"])
        inputs = [read(FOLDER / f"inputs/{sample}-{i}.bin", layout) for i, layout in layouts]
        for i, output in enumerate(forward(inputs)):
            if isinstance(output, torch.Tensor):
                write(FOLDER / f"outputs/{name}-{sample}-{i}.bin", output)


def main() -> None:
    # Registers the kernels for quantized operators that no delegate takes.
    with contextlib.suppress(ImportError):
        importlib.import_module("executorch.kernels.quantized")
    for library in sys.argv[1:]:
        torch.ops.load_library(library)
    manifest = json.loads((FOLDER / "probe.json").read_bytes())
    (FOLDER / "outputs").mkdir(exist_ok=True)
    for name in ("plain", "probed"):
        run(name, manifest)
    print(f"Wrote {FOLDER / 'outputs'}")


if __name__ == "__main__":
    main()
