"""ONNX Runtime's 8-bit products saturate on an x86 processor without VNNI."""

import os
import sys

import numpy as np
from onnx import TensorProto, helper, numpy_helper


def main():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["codes", "weights"], ["sums"])],
        "saturation",
        [helper.make_tensor_value_info("codes", TensorProto.UINT8, [2, 16])],
        [helper.make_tensor_value_info("sums", TensorProto.INT32, [2, 2])],
        [numpy_helper.from_array(np.full((16, 2), 127, np.int8), "weights")],
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 18)])
    session = onnxruntime.InferenceSession(model.SerializeToString())
    [sums] = session.run(None, {"codes": np.full((2, 16), 255, np.uint8)})
    actual, expected = int(sums[0, 0]), 16 * 255 * 127
    print(f"onnxruntime {onnxruntime.__version__}: {actual} for {expected}")
    return int(actual != expected)


if __name__ == "__main__":
    sys.exit(main())
