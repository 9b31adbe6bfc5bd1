"""The target `openvino`: ExecuTorch's OpenVINO delegate, on the CPU."""

from __future__ import annotations

import sys
from typing import Any

from numgap.errors import InputError, require
from numgap.results.recipe import REWRITING
from numgap.targets.executorch.stock_code import OPENVINO
from numgap.targets.executorch.target import PortableTarget


class OpenvinoTarget(PortableTarget):
    name = "openvino"
    packages = (*PortableTarget.packages, "openvino")
    schemes = ("int8",)
    takes = ("lower",)
    remedies = ("keep_float", *REWRITING, "undelegate")
    folds_weights = False
    delegate, stock_code = "OpenvinoBackend", OPENVINO

    def __init__(self) -> None:
        super().__init__()
        if sys.platform != "linux":
            raise InputError(
                "ExecuTorch's wheel has the OpenVINO back end only on Linux. Use such a machine."
            )
        require("openvino", extra="openvino", purpose="The target openvino")

    def quantizer(self, scheme: str) -> Any:
        require("nncf", extra="openvino", purpose="Quantizing for openvino")
        from executorch.backends.openvino.quantizer import OpenVINOQuantizer

        return OpenVINOQuantizer()

    def _partitioners(self) -> list[Any]:
        from executorch.backends.openvino.partitioner import OpenvinoPartitioner
        from executorch.exir.backend.compile_spec_schema import CompileSpec

        return [OpenvinoPartitioner([CompileSpec("device", b"CPU")])]
