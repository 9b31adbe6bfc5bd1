"""The child process: loads packages into Core ML, and predicts with them."""

import sys
from typing import Any

import coremltools
import numpy as np
import torch
from coremltools.proto.FeatureTypes_pb2 import ArrayFeatureType

from numgap.targets.child import Announce, serve

_loaded: dict[str, tuple[Any, Any]] = {}
"""By package: the model and its state."""


def _handle(request: dict[str, Any], announce: Announce) -> None:
    if "inputs" not in request:
        announce("load", None)
        _loaded[request["package"]] = _load(request)
        return
    announce("run", 0)
    model, state = _loaded[request["package"]]
    inputs = torch.load(request["inputs"], weights_only=True)
    description = model.get_spec().description
    described = next((f for f in description.functions if f.name == model.function_name), None)
    arrays = {
        given.name: _array(inputs[given.name], given.type.multiArrayType.dataType)
        for given in (described or description).input
    }
    outputs = model.predict(arrays, state=state)
    torch.save({n: torch.tensor(np.asarray(a)) for n, a in outputs.items()}, request["outputs"])


def _load(request: dict[str, Any]) -> tuple[Any, Any]:
    model = coremltools.models.MLModel(
        request["package"],
        compute_units=coremltools.ComputeUnit[request["compute_units"]],
        function_name=request["function"],
    )
    # coremltools turns a failed load into a warning.
    if model._framework_error is not None:
        raise model._framework_error
    if sys.platform != "darwin":
        raise RuntimeError("Core ML runs only on macOS")
    return model, model.make_state() if request["has_state"] else None


def _array(tensor: torch.Tensor, data_type: int) -> Any:
    dtype = torch.int32 if data_type == ArrayFeatureType.INT32 else torch.float32
    return tensor.to(dtype).contiguous().numpy()


if __name__ == "__main__":
    serve(_handle)
