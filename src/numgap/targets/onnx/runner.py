"""The child process: loads one ONNX model and feeds it the samples in order. Needs no torch."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from numgap.targets.child import Announce, serve
from numgap.targets.stopwatch import median_seconds
from numgap.targets.tensor_file import write_values

_Session = Callable[[list[str], dict[str, Any]], list[Any]]
_ERRORS_ONLY = 3


def _handle(request: dict[str, Any], announce: Announce) -> Any:
    announce("load", None)
    run = _evaluator(request["model"]) if request["engine"] == "evaluator" else _runtime(request)
    calls = []
    with Path(request["results"]).open("wb") as file:
        for index, source in enumerate(request["samples"]):
            announce("run", index)
            with np.load(source) as stored:
                feeds = {name: stored[f"arr_{i}"] for i, name in enumerate(request["inputs"])}
            if "timed" in request:
                return median_seconds(functools.partial(run, request["outputs"]), feeds.copy)
            calls.append(write_values(file, map(np.asarray, run(request["outputs"], feeds))))
    return calls


def _runtime(request: dict[str, Any]) -> _Session:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ERRORS_ONLY
    # The arena grows by doubling, and so may take twice what the probes need.
    options.enable_cpu_mem_arena = "timed" in request
    if request["engine"] == "verbatim":
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if saved := request.get("save"):
        options.optimized_model_filepath = saved
        options.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", f"{Path(saved).name}.data"
        )
    model = request["model"]
    if folder := request.get("weights"):
        # A probed copy lies elsewhere than its weights. This works only for a model from memory.
        key, model = (
            "session.model_external_initializers_file_folder_path",
            Path(model).read_bytes(),
        )
        options.add_session_config_entry(key, folder)
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]).run


def _evaluator(path: str) -> _Session:
    import onnx
    from onnx.reference import ReferenceEvaluator

    return ReferenceEvaluator(onnx.load(path)).run


if __name__ == "__main__":
    onnxruntime.disable_telemetry_events()
    # The evaluator computes with NumPy, whose warnings would crowd out an error's log.
    np.seterr(all="ignore")
    serve(_handle)
