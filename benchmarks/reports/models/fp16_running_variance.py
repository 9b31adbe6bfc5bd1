"""A network for raw 12-bit sensor images has a batch norm after its first convolution."""

import torch
from torch import nn


class Stem(nn.Module):
    def __init__(self, healthy):
        super().__init__()
        self.healthy = healthy
        self.conv = nn.Conv2d(1, 8, 3)
        self.norm = nn.BatchNorm2d(8, momentum=None)

    def forward(self, raw):
        x = self.conv(raw)
        if self.healthy:
            return self.norm(x / 64)
        return self.norm(x)


def build(healthy=False):
    torch.manual_seed(0)
    model = nn.Sequential(
        Stem(healthy), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.SiLU(), nn.Conv2d(8, 2, 1)
    )
    with torch.no_grad():
        model(torch.rand(8, 1, 16, 16) * 1800)
    return model.eval(), (torch.rand(2, 1, 16, 16) * 1800,)
