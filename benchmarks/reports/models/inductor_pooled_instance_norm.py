"""A channel gate is the unit vector of pooled features."""

import torch
from torch import nn
from torch.nn import functional as F


class NormedGate(nn.Module):
    def forward(self, x):
        pooled = F.instance_norm(x).mean((2, 3), keepdim=True)
        return x * F.normalize(pooled, dim=1)


class RectifiedGate(nn.Module):
    def forward(self, x):
        pooled = F.instance_norm(x).relu().mean((2, 3), keepdim=True)
        return x * F.normalize(pooled, dim=1)


def build(healthy=False):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.SiLU(),
        RectifiedGate() if healthy else NormedGate(),
        nn.Hardswish(),
        nn.Conv2d(8, 4, 3, bias=False),
    )
    return model.eval(), (torch.randn(2, 3, 12, 14),)
