"""The model that the folders beside it were written for. XNNPACK ignores its `alpha`."""

import torch
from torch import nn


def ramp(*shape):
    """Multiples of 1/8, which no random generator or processor can change."""
    count = torch.Size(shape).numel()
    return ((torch.arange(count) * 7 % 17 - 8) / 8).reshape(shape)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.first.weight.data, self.first.bias.data = ramp(4, 4) / 3, ramp(4)
        self.weight, self.bias = nn.Parameter(ramp(4, 3)), nn.Parameter(ramp(3))

    def forward(self, x):
        return torch.addmm(self.bias, self.first(x).relu(), self.weight, alpha=0.5).tanh()


def build():
    return Net().eval(), (ramp(2, 4),)
