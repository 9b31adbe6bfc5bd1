"""`--quantize` on ONNX Runtime: exports the model, and applies ONNX Runtime's own quantizer."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from numgap.errors import TargetError, summarize
from numgap.targets.base import Job
from numgap.targets.onnx.given.target import OnnxFile

SCHEMES = ("int8", "int8-dynamic")


class QuantizedExport(OnnxFile):
    name = "onnxruntime"
    schemes = SCHEMES
    packages = ("onnx", "onnx-ir", "onnxscript", "onnxruntime")
    is_built_here, is_file = True, False

    def __init__(self, scheme: str) -> None:
        super().__init__(Path("the quantized model"))
        self._scheme = scheme

    def build(self, job: Job) -> None:
        import onnx
        import torch

        from numgap.frontend.export.exporter import export_model
        from numgap.targets.onnx.conversion import export_for_onnx, refusal

        traced, plain = job.traced, job.folder / "float.onnx"
        how = {"strict": False, "export": export_for_onnx}
        exported = export_model(traced.model, traced.samples[0], traced.dynamic_shapes, **how)  # type: ignore[arg-type]
        try:
            converted = torch.onnx.export(exported, verbose=False)
        except Exception as error:
            raise refusal(error) from error
        assert converted is not None
        model = converted.model_proto
        # The quantizer transposes weights, and then trips over their recorded shapes.
        del model.graph.value_info[:]
        onnx.save(model, plain, save_as_external_data=True, location="float.data")
        self._path = job.folder / "quantized.onnx"
        try:
            self._quantize(job, plain)
        except Exception as error:
            raise TargetError(
                f"ONNX Runtime's quantizer failed with {summarize(error)}\nQuantize the file "
                "yourself, and give it with --against.",
                "build",
            ) from error
        super().build(job)

    def _quantize(self, job: Job, plain: Path) -> None:
        from onnxruntime import quantization

        from numgap.targets.onnx.given.feeds import feeds_for
        from numgap.targets.onnx.model_graph import ModelGraph

        # Signed weights would saturate on x86 processors without VNNI.
        unsigned = quantization.QuantType.QUInt8
        how = {"per_channel": True, "weight_type": unsigned, "use_external_data_format": True}
        if self._scheme == "int8-dynamic":
            quantization.quantize_dynamic(plain, self._path, op_types_to_quantize=["MatMul"], **how)
            return
        graph, traced = ModelGraph(plain), job.traced
        feeds = (feeds_for(graph, traced.model, sample, []) for sample in traced.samples[1:])

        class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
            def get_next(self) -> Any:
                return next(feeds, None)

        kinds = ["Conv", "Gemm", "MatMul"]
        quantization.quantize_static(
            plain, self._path, Reader(), op_types_to_quantize=kinds, activation_type=unsigned, **how
        )
