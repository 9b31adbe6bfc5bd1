"""Shared by the tests."""

import functools
import inspect
import os
import subprocess
import sys
from pathlib import Path

import torch
from warm.python import warm_python

import numgap
from numgap.frontend.export.exporter import export_model
from numgap.ir.inputs import Inputs
from numgap.passes.program import Exported

ROOT = Path(__file__).parent.parent
CASES = ROOT / "tests" / "cases"


class Composed(torch.nn.Module):
    """A model made of one function and its layers."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


@functools.cache
def compare_case(name, target, quantize=None):
    return numgap.compare(CASES / f"{name}.py", target=target, quantize=quantize)


def export(model, *inputs, strict=False):
    example = Inputs(inputs, {})
    return Exported(export_model(model, example, strict=strict), example, None)


def int8_program(model, *inputs, strict=False, scheme="int8"):
    from numgap.targets.registry import find_target

    quantizer = find_target("xnnpack").quantizer(scheme)
    return export(model, *inputs, strict=strict).quantized(quantizer, [Inputs(inputs, {})])


def line_of(function, text):
    """The number of the one line of `function` that holds `text`."""
    lines, start = inspect.getsourcelines(function)
    [number] = [start + i for i, line in enumerate(lines) if text in line and "line_of" not in line]
    return number


def holds(document, older):
    """Later releases may add keys."""
    if isinstance(older, dict):
        return all(key in document and holds(document[key], older[key]) for key in older)
    if isinstance(older, list):
        return len(document) == len(older) and all(map(holds, document, older))
    return document == older


def run_numgap(*arguments, cold=False, **options):
    # These commands start quickly, since they import no PyTorch.
    cold = cold or arguments[0] in ("log", "diff", "report")
    command = [sys.executable if cold else warm_python(), "-m", "numgap", *map(str, arguments)]
    # pytest's readline sets COLUMNS behind os.environ's back.
    options.setdefault("env", dict(os.environ))
    return subprocess.run(command, capture_output=True, text=True, **options)


def quick_quantizer():
    """Static int8 without the patterns of batch norms in training, which take seconds to trace."""
    from numgap.targets.registry import find_target

    quantizer = find_target("xnnpack").quantizer("int8")
    quantizer.SUPPORTED_PATTERNS = [p for p in quantizer.SUPPORTED_PATTERNS if "_bn" not in p.name]
    return quantizer
