"""Faults of ExecuTorch's Qualcomm back end in 8 bits, on the emulator of the HTP."""

import functools

import torch
from qualcomm_steps import run
from showing import Case, show
from torch import nn

torch.manual_seed(0)
GROUPED = nn.ConvTranspose2d(8, 6, 2, 2, groups=2)
GROUPED.weight.data *= torch.rand(8, 3, 1, 1) * 4

CASES = {
    "grouped_transposed": Case(lambda conv, x: conv(x), torch.randn(2, 8, 9, 10), layers=[GROUPED]),
    "narrow_average": Case(
        lambda x: nn.functional.avg_pool2d(nn.functional.hardswish(x), 4), torch.randn(1, 8, 16, 16)
    ),
    "cumsum": Case(lambda x: x.cumsum(1), torch.randn(2, 16, 4)),
}

if __name__ == "__main__":
    show(CASES, functools.partial(run, formats="8a8w"), "torchao", "executorch", tolerance=0.05)
