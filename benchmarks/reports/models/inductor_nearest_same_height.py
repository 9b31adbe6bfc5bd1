"""A text-line recognizer enlarges a feature map of three rows by a quarter."""

import torch
from torch import nn
from torch.nn import functional as F


class ByFactor(nn.Module):
    def forward(self, x):
        return F.interpolate(x, scale_factor=1.25, mode="nearest")


class BySize(nn.Module):
    def forward(self, x):
        return F.interpolate(x, size=(3, 20), mode="nearest")


def build(healthy=False):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 8, 3, 2, 1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        BySize() if healthy else ByFactor(),
        nn.Conv2d(8, 8, 3, padding=1),
        nn.GELU(),
        nn.Conv2d(8, 5, 1, bias=False),
    )
    return model.eval(), (torch.randn(2, 1, 12, 64),)
