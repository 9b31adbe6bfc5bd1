"""Faults of litert-torch and LiteRT's interpreter in float32."""

import torch
import torch.nn.functional as F
from litert_steps import run
from showing import Case, show
from torch import nn

torch.manual_seed(0)
IMAGE, HEADS = torch.randn(1, 4, 9, 10), torch.randn(1, 1, 2, 4)

CASES = {
    "output_padding": Case(
        lambda conv, x: conv(x),
        torch.randn(2, 8, 16),
        layers=[nn.ConvTranspose1d(8, 4, 4, 2, 1, output_padding=1)],
    ),
    "softplus": Case(F.softplus, torch.linspace(-24, -12, 8)),
    "wide_integers": Case(lambda a: a * 100_003, torch.arange(2**20, 2**20 + 4)),
    "hidden_row": Case(
        F.scaled_dot_product_attention, HEADS, HEADS + 1, HEADS + 2, torch.eye(2).triu(1).bool()
    ),
    "ceil_max_pool": Case(lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True), IMAGE),
    "max_pool_indices": Case(lambda x: F.max_pool2d(x, 2, return_indices=True)[1], IMAGE),
    "bilinear_scale": Case(lambda x: F.interpolate(x, None, 1.7, "bilinear"), IMAGE),
    "nearest": Case(lambda x: F.interpolate(x, (7, 14)), IMAGE),
    "lost_state": Case(
        lambda total, x: total.add_(x) * 2, torch.ones(4), layers=[torch.zeros(4)], calls=2
    ),
}

if __name__ == "__main__":
    show(CASES, run, "litert-torch", "ai-edge-litert")
