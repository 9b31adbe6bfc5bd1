"""Faults of ExecuTorch's Qualcomm back end in float16, on the emulator of the HTP."""

import torch
import torch.nn.functional as F
from qualcomm_steps import run
from showing import Case, filled, show
from torch import nn

torch.manual_seed(0)
X, IMAGE, SEQUENCE = torch.randn(8, 37), torch.randn(1, 4, 9, 10), torch.randn(2, 8, 16)
SLOPES = torch.tensor([0.1, 0.5, -1, 2])


def layer(module, x):
    return Case(lambda module, x: module(x), x, layers=[module])


def shifted(history, x):
    history[1:] = history[:-1].clone()
    history[0] = x
    return history * 2


CASES = {
    "selu": Case(F.selu, X),
    "prelu": layer(filled(nn.PReLU(4), weight=SLOPES), torch.randn(2, 4, 5, 4)),
    "softplus": Case(F.softplus, X * 30),
    "exponentials": Case(lambda x: x.logsumexp(-1), X * 30),
    "asinh": Case(torch.asinh, X * 30),
    "tiny_exp": Case(torch.exp, torch.linspace(-100, -60, 296).view(8, 37)),
    "near_zero": Case(torch.log1p, X.abs() * 1e-3),
    "powers": Case(lambda x: x.norm(3, -1), X * 30),
    "infinity": Case(lambda x, hidden: x.masked_fill(hidden, -torch.inf), X, X > 0),
    "cast_bool": Case(lambda x: x.bool(), X),
    "cast_round_trip": Case(lambda x: x.long().float() + 0.5, X),
    "bytes": Case(lambda x: x.float() / 255, torch.arange(256, dtype=torch.uint8).view(8, 32)),
    "compare_fraction": Case(lambda a: a >= 2.5, torch.arange(6)),
    "wide_integers": Case(lambda a: a * 100_003, torch.arange(2**20, 2**20 + 4)),
    "batch_norm_eps": layer(filled(nn.BatchNorm2d(4, eps=0.1), running_var=0.3), IMAGE),
    "batch_norm_plain": layer(
        filled(nn.BatchNorm1d(16, affine=False), running_mean=1, running_var=2), SEQUENCE[0]
    ),
    "batch_norm_untracked": layer(nn.BatchNorm2d(4, track_running_stats=False), IMAGE * 30),
    "instance_norm": layer(nn.InstanceNorm2d(4, affine=True), IMAGE * 1e-3),
    "local_response_norm": layer(nn.LocalResponseNorm(4, alpha=0.1, k=2), SEQUENCE * 30),
    "ceil_avg_pool": layer(nn.AvgPool2d(2, ceil_mode=True, count_include_pad=False), IMAGE),
    "ceil_max_pool": layer(nn.MaxPool2d(2, 2, 1, ceil_mode=True), IMAGE),
    "pad_before_max_pool": Case(
        lambda x: F.max_pool2d(F.pad(x, [1] * 4, value=0.0), 2, 2), torch.randn(1, 8, 16, 16) + 5
    ),
    "pad_before_avg_pool": Case(
        lambda x: F.avg_pool2d(F.pad(x, [1] * 4, value=0.0), 3, 2, 1, False, False),
        torch.randn(1, 8, 8, 8),
    ),
    "pad_channels": Case(lambda x: F.pad(x, (0, 1, 2, 0, 1, 2), value=-1.5), IMAGE),
    "pad_negative": Case(lambda x: F.pad(x, (-1, 2, 1, -2)), IMAGE),
    "bilinear_scale": layer(nn.Upsample(None, 1.7, "bilinear"), IMAGE),
    "linear_1d": layer(nn.Upsample(17, mode="linear"), torch.randn(2, 4, 11)),
    "nearest": layer(nn.Upsample((7, 14)), IMAGE),
    "channels_last": Case(lambda x: x[:, 1:3] * 2, IMAGE.to(memory_format=torch.channels_last)),
    "weight_in_two_layouts": Case(
        lambda w, x: F.conv_transpose2d(F.conv2d(x, w), w),
        IMAGE,
        layers=[nn.Parameter(torch.randn(4, 4, 3, 3))],
    ),
    "state": Case(shifted, torch.randn(16), layers=[torch.zeros(16, 16)], calls=3),
}

if __name__ == "__main__":
    show(CASES, run, "executorch", tolerance=0.02)
