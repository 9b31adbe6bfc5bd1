"""Faults of coremltools' converter. Core ML itself does not run, so this works on any system.

The float32 program is evaluated by coremltools' own rules for folding constants.
"""

import coremltools as ct
import torch
import torch.nn.functional as F
from coremltools.converters.mil import Builder
from coremltools.converters.mil.mil import Function, types
from showing import Case, filled, show
from torch import nn, tensor

torch.manual_seed(0)
IMAGE, HEADS = torch.randn(1, 4, 4, 4), torch.randn(1, 1, 2, 4)
SCALES = tensor([2.0, 3.0, 4.0, 5.0]).view(1, 4, 1, 1)
FIRST_ROW_HIDDEN = tensor([[False, False], [True, True]])


def in_turn(*layers):
    return Case(lambda chain, x: chain(x), IMAGE, layers=[nn.Sequential(*layers)])


def accumulated(total, x):
    total.add_(x)
    return total * 2


CASES = {
    "gelu_tanh": Case(lambda x: F.gelu(x, approximate="tanh"), tensor([-2.7])),
    "softplus_threshold": Case(lambda x: F.softplus(x, threshold=1), tensor([1.5])),
    "reciprocal": Case(torch.reciprocal, tensor([1e-4])),
    "log_softmax": Case(lambda x: x.log_softmax(-1), tensor([0.0, -200.0])),
    "rms_norm": Case(lambda x: F.rms_norm(x, [2], torch.ones(2), 1e-5), tensor([[1e-3, 2e-3]])),
    "cosine_eps": Case(lambda x: F.cosine_similarity(x, x + x, 1, 1e-2), tensor([[0.03, 0.04]])),
    "atan2_of_zero": Case(torch.atan2, tensor([0.0, 0.0]), tensor([-1.0, 0.0])),
    "crossed_clamp": Case(torch.clamp, tensor([0.0]), tensor([2.0]), tensor([1.0])),
    "narrow_cast": Case(lambda x: x.to(torch.uint8).int(), tensor([-1])),
    "wide_integers": Case(lambda x: x * 100_003, tensor([2**20])),
    "hidden_row": Case(
        F.scaled_dot_product_attention, HEADS, HEADS + 1, HEADS + 2, FIRST_ROW_HIDDEN
    ),
    "scale_and_shift": Case(
        lambda a, b, x: x * a + b, torch.ones(1, 4, 2, 2), layers=[SCALES, -SCALES]
    ),
    "running_statistics": in_turn(nn.InstanceNorm2d(4, track_running_stats=True)),
    "initial_state": Case(accumulated, torch.ones(2), layers=[torch.full((2,), 5.0)]),
    "antialias": Case(lambda x: F.interpolate(x, (2, 2), mode="bilinear", antialias=True), IMAGE),
    "grouped_transposed_norm": in_turn(
        nn.ConvTranspose2d(4, 4, 1, groups=2), filled(nn.BatchNorm2d(4), weight=[1, 2, 3, 4])
    ),
}

# coremltools has no values for these operations, so PyTorch's twin gets their arguments.
TWINS = {
    "batch_norm": lambda x, mean, variance, gamma, beta, epsilon: F.batch_norm(
        x, mean, variance, gamma, beta, eps=epsilon.item()
    ),
    "instance_norm": lambda x, epsilon, **_: F.instance_norm(x, eps=epsilon.item()),
    "upsample_bilinear": lambda x, scale_factor_height, align_corners, **_: F.interpolate(
        x, None, scale_factor_height.item(), "bilinear", align_corners.item()
    ),
    "conv_transpose": lambda x, weight, bias, groups, **_: F.conv_transpose2d(
        x, weight, bias, groups=groups.item()
    ),
}


def run(model, calls):
    [inputs] = calls
    exported = torch.export.export(model, inputs).run_decompositions({})
    # The converter takes state only in float16, and from iOS 18 on.
    has_state = bool(exported.graph_signature.buffers_to_mutate)
    program = ct.convert(
        exported,
        convert_to="milinternal",
        compute_precision=ct.precision.FLOAT16 if has_state else ct.precision.FLOAT32,
        minimum_deployment_target=ct.target.iOS18 if has_state else None,
    )
    main, given, values = program.functions["main"], iter(inputs), {}
    for variable in main.inputs.values():
        # A program has no place for a state's first values.
        x = torch.zeros(variable.shape) if types.is_state(variable.sym_type) else next(given)
        values[variable] = x.numpy().astype(types.nptype_from_builtin(variable.dtype))
    for op in main.operations:
        values[op.outputs[0]] = op.outputs[0].val if op.op_type == "const" else result(op, values)
    return [values[main.outputs[0]]]


def result(op, values):
    given = {name: values[variable] for name, variable in op.inputs.items()}
    if op.op_type in ("read_state", "coreml_update_state"):
        return given.get("value", given.get("input"))
    if op.op_type in TWINS:
        given.pop("pad_type", None)
        return TWINS[op.op_type](**{name: tensor(x) for name, x in given.items()}).numpy()
    with Function({}):
        return getattr(Builder, op.op_type)(**given).val


if __name__ == "__main__":
    show(CASES, run, "coremltools")
