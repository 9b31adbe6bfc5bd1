"""Faults of static int8 on ExecuTorch's OpenVINO delegate.

`saturation` needs an x86 processor without VNNI, or ONEDNN_MAX_CPU_ISA=AVX2.
"""

import torch
from executorch_steps import quantized
from on_openvino import run_delegated
from showing import Case, filled, show
from torch import nn

torch.manual_seed(0)
CASES = {
    "shared_weight": Case(
        lambda linear, x: linear(linear(x) * 3),
        torch.randn(8, 8),
        layers=[nn.Linear(8, 8, bias=False)],
    ),
    "saturation": Case(
        lambda linear, x: linear(x),
        torch.ones(2, 16),
        layers=[filled(nn.Linear(16, 8, bias=False), weight=1)],
    ),
}


def run_int8(model, calls):
    from executorch.backends.openvino.quantizer import OpenVINOQuantizer

    return run_delegated(quantized(model, calls, OpenVINOQuantizer(), fold_quantize=False), calls)


if __name__ == "__main__":
    show(CASES, run_int8, "executorch", "openvino", "nncf", tolerance=0.05)
