"""A classifier for images of any size halves its feature map before pooling."""

import torch
from torch import nn
from torch.nn import functional as F


class HalveByInt(nn.Module):
    def forward(self, x):
        size = (int(x.shape[2] / 2), int(x.shape[3] / 2))
        return F.interpolate(x, size=size, mode="bilinear")


class HalveByFloor(nn.Module):
    def forward(self, x):
        return F.interpolate(x, size=(x.shape[2] // 2, x.shape[3] // 2), mode="bilinear")


class Peak(nn.Module):
    def forward(self, x):
        return x.amax((2, 3))


def build(healthy=False):
    torch.manual_seed(0)
    halve = HalveByFloor() if healthy else HalveByInt()
    features = nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), halve, nn.Conv2d(8, 8, 1)
    return nn.Sequential(*features, Peak(), nn.Linear(8, 4)).eval(), (torch.randn(2, 3, 12, 12),)


def samples():
    torch.manual_seed(1)
    return [(torch.randn(2, 3, *size),) for size in ((12, 12), (24, 32), (40, 40))]


def dynamic_shapes():
    return ({axis: torch.export.Dim.DYNAMIC(min=8, max=48) for axis in (2, 3)},)
