"""A segmentation head brings a map of 26 by 26 up to 64 by 64."""

import torch
from torch import nn
from torch.nn import functional as F


class Resize(nn.Module):
    def forward(self, x):
        return F.interpolate(x, size=(64, 64), mode="nearest")


class Lookup(nn.Module):
    def forward(self, x):
        source = torch.arange(64) * 26 // 64
        return x.index_select(2, source).index_select(3, source)


def build(healthy=False):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1),
        nn.ReLU(),
        nn.Conv2d(8, 8, 1),
        Lookup() if healthy else Resize(),
        nn.Conv2d(8, 8, 3, padding=1),
        nn.Tanh(),
        nn.Conv2d(8, 3, 1, bias=False),
    )
    return model.eval(), (torch.randn(1, 3, 52, 52),)
