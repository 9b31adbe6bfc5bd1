"""Faults of `torch.onnx.export` and of ONNX Runtime."""

import os

import torch
import torch.nn.functional as F
from showing import Case, show
from torch import nn

torch.manual_seed(0)
ROWS, HEADS = torch.randn(4, 6), torch.randn(1, 1, 2, 4)
FIRST_ROW_HIDDEN = torch.tensor([[False, False], [True, True]])


def fourth_power_norm(scale, shift, x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.pow(4).mean(-1, keepdim=True) + 1e-5).sqrt() * scale + shift


def accumulated(total, x):
    total.add_(x)
    return total * 2


CASES = {
    "divisor_override": Case(lambda x: F.avg_pool2d(x, 2, divisor_override=3), HEADS),
    "scatter_mean": Case(
        lambda x, at, y: x.scatter_reduce(0, at, y, "mean"),
        *(torch.ones(2), torch.tensor([0, 0]), torch.tensor([2.0, 6.0])),
    ),
    "floor_divide": Case(lambda x, y: x // y, torch.tensor([1.0]), torch.tensor([0.1])),
    "atan2_of_zero": Case(torch.atan2, torch.tensor([0.0]), torch.tensor([-1.0])),
    "logsigmoid": Case(F.logsigmoid, torch.tensor([-20.0, -30.0])),
    "hidden_row": Case(
        F.scaled_dot_product_attention, HEADS, HEADS + 1, HEADS + 2, FIRST_ROW_HIDDEN
    ),
    "lost_state": Case(accumulated, torch.ones(2), layers=[torch.zeros(2)], calls=2),
    "float64_number": Case(lambda x: x * 0.1 - x / 10, torch.ones(2, dtype=torch.float64)),
    "small_addend": Case(lambda x: x.abs() + 1e-9, torch.zeros(2)),
    "factor_near_one": Case(lambda x: x.abs() * 1.000005 - 1, torch.ones(2)),
    "transposed_times_vector": Case(lambda x, v: x.T @ v, ROWS, torch.randn(4)),
    "layer_norm_fusion": Case(
        fourth_power_norm, ROWS, layers=[nn.Parameter(torch.randn(6)) for _ in range(2)]
    ),
}


def run(model, calls):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    program = torch.onnx.export(torch.export.export(model, calls[0]), verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    names = [value.name for value in session.get_inputs()]
    feeds = [{n: x.numpy() for n, x in zip(names, inputs, strict=True)} for inputs in calls]
    return [session.run(None, feed)[0] for feed in feeds]


if __name__ == "__main__":
    show(CASES, run, "onnxscript", "onnxruntime")
