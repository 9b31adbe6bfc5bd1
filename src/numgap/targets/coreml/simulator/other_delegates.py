"""Stands in for delegates other than Core ML, such as XNNPACK for the operators that it leaves.

Each one's graph is emitted as a program of its own, which then runs in PyTorch like the rest.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from numgap.errors import InputError
from numgap.formats.executorch.pte import PteFile
from numgap.formats.executorch.pte_method import PteMethod
from numgap.targets.coreml.simulator.method_runner import Delegate, MethodRunner


def write_stand_in(folder: Path, index: int, lowered: Any) -> None:
    """Emit a delegate's graph, unless it holds an operator that ExecuTorch does not have."""
    from executorch.exir import EdgeCompileConfig, EdgeProgramManager

    from numgap.frontend.export.exporter import copy_program

    try:
        config = EdgeCompileConfig(_check_ir_validity=False)
        edge = EdgeProgramManager(copy_program(lowered.original_module), compile_config=config)
        data = edge.to_executorch().buffer
    except Exception:
        return
    _path(folder, index).write_bytes(data)


def load_stand_in(folder: Path, index: int, backend: str) -> Delegate:
    if not _path(folder, index).exists():
        raise InputError(
            f"lower() gives a part of the model to {backend}, which the target coreml cannot run. "
            "Keep only the CoreMLPartitioner; what it leaves runs in PyTorch."
        )
    method = PteMethod(PteFile.open(_path(folder, index)))
    return Delegate(len(method.inputs), MethodRunner(method, {}).run)


def _path(folder: Path, index: int) -> Path:
    return folder / f"delegate-{index}.pte"
