"""Names the files in a build's folder, and describes how their model fits the PyTorch model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

CONVERTED = "converted.onnx"
"""The model as the exporter translated it."""
OPTIMIZED = "model.onnx"
"""The same after the exporter's optimizer: what `torch.onnx.export` gives a user."""
WEIGHTS = f"{OPTIMIZED}.data"
"""The file that it refers to by this name."""

OutputKind = Literal["tensor", "number", "none"]


@dataclass
class OnnxProbePlan:
    names: dict[str, str]
    """The reference operator whose result each ONNX value is."""
    inputs: list[int]
    """For each input of the ONNX model, its position in a flattened sample."""
    outputs: list[OutputKind]
    """One for each output of the PyTorch model. The ONNX model leaves out those that are None."""
