"""A forecaster takes the place in a 90-second cycle from Unix times held as floats."""

import torch
from torch import nn


class Forecaster(nn.Module):
    def __init__(self, healthy):
        super().__init__()
        self.healthy = healthy
        self.readings = nn.Sequential(nn.Linear(6, 16), nn.ReLU())
        self.cycle = nn.Linear(1, 16)
        self.head = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 2))

    def offset(self, seconds):
        if self.healthy:
            return torch.fmod(seconds, 90.0)
        return torch.remainder(seconds, 90.0)

    def forward(self, x, seconds):
        place = self.offset(seconds) / 45 - 1
        return self.head(self.readings(x) + self.cycle(place))


def build(healthy=False):
    torch.manual_seed(0)
    return Forecaster(healthy).eval(), (torch.randn(32, 6), 1.7e9 + 1e6 * torch.rand(32, 1))
