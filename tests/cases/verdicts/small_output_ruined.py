"""Boxes in pixels and scores, as any detector returns them. One channel is an outlier."""
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.box, self.mid, self.cls = nn.Linear(16, 4), nn.Linear(16, 32), nn.Linear(32, 4)
        self.mid.bias.data[0] = 150
        self.cls.weight.data[:, 0] = 0

    def forward(self, x):
        return self.box(x) * 20 + 30, self.cls(self.mid(x))


def build():
    torch.manual_seed(0)
    return Net().eval(), (torch.randn(64, 16),)
