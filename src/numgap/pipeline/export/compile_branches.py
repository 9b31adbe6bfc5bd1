"""Finds model code that takes another path under `torch.compile`, and computes something else."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch

from numgap.analysis.detect.export_faults import agree
from numgap.errors import InputError
from numgap.frontend.eager.runner import plain_attention, run_eager, uncompiled
from numgap.ir.inputs import Inputs
from numgap.ir.trace import LineFault
from numgap.pipeline.export.causes import forks_between, lines_of_last

_TEXT = (
    "The model takes another path here while it is compiled, and that path computes something "
    "else than eager mode does."
)


def as_if_compiling() -> contextlib.AbstractContextManager[Any]:
    """Code that asks is told that it is being compiled."""
    return mock.patch.multiple(
        torch.compiler, _is_compiling_flag=True, is_dynamo_compiling=lambda: True
    )


def compile_branch_fault(model: torch.nn.Module, samples: Sequence[Inputs]) -> LineFault | None:
    with uncompiled(), plain_attention():
        eager = run_eager(model, samples)
        try:
            with as_if_compiling():
                if all(map(agree, eager, run_eager(model, samples))):
                    return None
                compiling = lines_of_last(model, samples)
        except InputError:
            # Such a path may need the compiler itself.
            return None
        forks = forks_between(compiling, lines_of_last(model, samples))
    line, module = compiling[forks[0]] if forks else (None, "")
    return LineFault("frozen_branch", module, (line,) if line else (), _TEXT)
