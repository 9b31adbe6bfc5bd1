"""What a build leaves in its folder."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from numgap.results import strict_json

CONVERTED = "converted.onnx"
"""The model as the exporter translated it."""
OPTIMIZED = "model.onnx"
"""The same after the exporter's optimizer: what `torch.onnx.export` gives a user."""
WEIGHTS = f"{OPTIMIZED}.data"
"""The file that it refers to by this name."""
_PLAN = "plan.json"

OutputKind = Literal["tensor", "number", "none"]


@dataclass
class OnnxProbePlan:
    names: dict[str, str]
    """The reference operator whose result each ONNX value is."""
    inputs: list[int]
    """For each input of the ONNX model, its position in a flattened sample."""
    outputs: list[OutputKind]
    """One for each output of the PyTorch model. The ONNX model leaves out those that are None."""

    def save(self, folder: Path) -> None:
        (folder / _PLAN).write_text(strict_json.dumps(self), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> OnnxProbePlan:
        return strict_json.structure(json.loads((folder / _PLAN).read_bytes()), cls)
