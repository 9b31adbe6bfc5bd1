"""Faults of LiteRT's quantizer in static int8."""

import functools

import torch
from ai_edge_quantizer import recipe
from litert_steps import run
from showing import Case, filled, show
from torch import nn

torch.manual_seed(0)
CONV = filled(nn.Conv2d(64, 2, 3), bias=-0.8)
CONV.weight.data[1] = -1e-7 * torch.rand(64, 3, 3)

CASES = {
    "saturated_bias": Case(
        lambda conv, x: conv(x).relu(), 10 * torch.randn(1, 64, 6, 6).relu(), layers=[CONV]
    ),
}

if __name__ == "__main__":
    run_int8 = functools.partial(run, recipe=recipe.static_wi8_ai8())
    show(CASES, run_int8, "ai-edge-quantizer", "ai-edge-litert", tolerance=0.03)
