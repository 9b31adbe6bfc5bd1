"""Lowers an exported program as its user would, and keeps the graph that was emitted."""

from __future__ import annotations

import contextlib
import importlib
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from executorch.exir import EdgeProgramManager, ExecutorchProgramManager
from executorch.exir.backend.utils import is_same_node
from torch.export import ExportedProgram

from numgap.errors import InputError, NumgapError, TargetError, summarize
from numgap.results.source.stack_frames import is_users_file
from numgap.targets.failing_node import causes, failing_operator


def lower_into(
    path: Path, exported: ExportedProgram, lower: Callable[[ExportedProgram], Any]
) -> ExportedProgram | None:
    """Write the `.pte`, and any `.ptd`. Returns the emitted graph, if it could be seen."""
    with contextlib.suppress(ImportError):
        # Registers the out variants of quantized operators that no delegate takes.
        importlib.import_module("executorch.kernels.quantized")
    emitted, emit = list[Any](), EdgeProgramManager.to_executorch

    def to_executorch(*args: Any, **kwargs: Any) -> Any:
        """Keep the program, for a `lower()` that hands back only its bytes."""
        emitted.append(emit(*args, **kwargs))
        return emitted[-1]

    try:
        # With gradients on, ExecuTorch's passes refuse a buffer that is written from a weight.
        with torch.no_grad(), patch.object(EdgeProgramManager, "to_executorch", to_executorch):
            built = lower(exported)
            if isinstance(built, EdgeProgramManager):
                built = built.to_executorch()
    except NumgapError:
        raise
    except Exception as error:
        cause = error.__cause__ or error
        if isinstance(cause, NumgapError):
            raise cause from None
        raise TargetError(
            f"ExecuTorch could not lower the model: {summarize(cause)}\n"
            f"{_place_of(error, exported)}Run with --verbose to see the log and the traceback.",
            "build",
        ) from error
    finally:
        # It has no limit, and would hold the graphs of every build.
        is_same_node.cache_clear()
    if isinstance(built, bytes | bytearray | memoryview):
        built = next((program for program in emitted if program.buffer == built), built)
    if isinstance(built, bytes | bytearray | memoryview):
        path.write_bytes(built)
        return None
    if not isinstance(built, ExecutorchProgramManager):
        raise InputError(
            f"lower() returned a value of type {type(built).__name__}. Return the result of "
            "to_edge_transform_and_lower(...), of its to_executorch(), or that program's buffer."
        )
    if "forward" not in built.methods:
        raise InputError("lower() built no method named forward. Lower the program that it gets.")
    with path.open("wb") as file:
        built.write_to_file(file)
    built.write_tensor_data_to_file(str(path.parent))
    return built.exported_program()


def _place_of(error: Exception, exported: ExportedProgram) -> str:
    frame = traceback.extract_tb(causes(error)[-1].__traceback__ or error.__traceback__)[-1]
    is_in_library = "-packages" in frame.filename or not is_users_file(frame.filename)
    if not is_in_library:
        return f"It was raised at {frame.filename}:{frame.lineno}. "
    if (operator := failing_operator(error, exported.graph)) and (line := operator.source):
        return f"That is {operator.op} at {line.file}:{line.line}. Write that step another way. "
    return ""
