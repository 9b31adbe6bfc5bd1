"""Faults of ExecuTorch's Qualcomm back end with 16-bit activations, on the emulator of the HTP."""

import functools

import torch
from qualcomm_steps import run
from showing import Case, filled, show

torch.manual_seed(0)
X, CONV = torch.randn(8, 37), filled(torch.nn.Conv2d(3, 2, 7), bias=-1.0)
CONV.weight.data[1] *= 1e-14
TWICE = filled(torch.nn.Linear(37, 37), bias=torch.randn(37))

CASES = {
    "log": Case(torch.log1p, X.abs()),
    "number_to_power": Case(lambda x: 1.5**x, X),
    "saturated_bias": Case(lambda conv, x: conv(x), torch.randn(1, 3, 16, 16), layers=[CONV]),
    "shared_bias": Case(lambda layer, x: layer(8 * layer(x / 8).tanh()), X / 4, layers=[TWICE]),
}

if __name__ == "__main__":
    show(CASES, functools.partial(run, formats="16a8w"), "torchao", "executorch", tolerance=0.05)
