"""The target `openvino`: ExecuTorch's OpenVINO delegate, on the CPU."""

from __future__ import annotations

from typing import Any

from numgap.errors import require
from numgap.results.recipe import REWRITING
from numgap.targets.executorch.target import PortableTarget


class OpenvinoTarget(PortableTarget):
    name = "openvino"
    packages = (*PortableTarget.packages, "openvino")
    schemes = ("int8",)
    remedies = ("keep_float", *REWRITING, "undelegate")
    folds_weights = False

    def __init__(self) -> None:
        super().__init__()
        require("openvino", extra="openvino", purpose="The target openvino")

    def quantizer(self, scheme: str) -> Any:
        require("nncf", extra="openvino", purpose="Quantizing for openvino")
        from executorch.backends.openvino.quantizer import OpenVINOQuantizer

        return OpenVINOQuantizer()

    def _partitioners(self) -> list[Any]:
        from executorch.backends.openvino.partitioner import OpenvinoPartitioner
        from executorch.exir.backend.compile_spec_schema import CompileSpec

        return [OpenvinoPartitioner([CompileSpec("device", b"CPU")])]
