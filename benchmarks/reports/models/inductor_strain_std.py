"""A detector of gravitational waves standardizes strain of about 1e-23 before its convolutions."""

import torch
from torch import nn


class Standardize(nn.Module):
    def forward(self, strain):
        spread = strain.std(-1, keepdim=True)
        return strain / spread.clamp(min=1e-25)


class RescaleFirst(nn.Module):
    def forward(self, strain):
        scaled = strain * 1e23
        return scaled / scaled.std(-1, keepdim=True).clamp(min=1e-2)


def build(healthy=False):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.AvgPool1d(2),
        RescaleFirst() if healthy else Standardize(),
        nn.Conv1d(2, 8, 5),
        nn.GELU(),
        nn.Conv1d(8, 4, 5),
        nn.Tanh(),
    )
    return model.eval(), (torch.randn(2, 2, 128) * 1e-23,)
