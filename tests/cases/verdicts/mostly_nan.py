"""One weight is NaN, and so is every output value but a count."""
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 100), nn.Linear(100, 100)
        self.first.weight.data[0, 0] = torch.nan

    def forward(self, x):
        return self.second(self.first(x)), torch.tensor(1) + x.shape[0]


def build():
    torch.manual_seed(0)
    return Net().eval(), (torch.randn(8, 16),)
