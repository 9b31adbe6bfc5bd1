"""A streaming model splices new frames into its carried block, hands that on, and resets it."""

import torch
from torch import nn


class Stream(nn.Module):
    def __init__(self, healthy):
        super().__init__()
        self.healthy = healthy
        self.encode = nn.Sequential(nn.Linear(12, 16), nn.GELU(), nn.Linear(16, 16))
        self.head = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4))
        self.register_buffer("block", torch.zeros(8, 16))

    def forward(self, frames):
        x = self.encode(frames)
        if self.healthy:
            window = torch.cat([self.block[:2], x, self.block[6:]])
        else:
            window = torch.slice_scatter(self.block, x, 0, 2, 6)
        self.block.zero_()
        return self.head(window), window


def build(healthy=False):
    torch.manual_seed(0)
    return Stream(healthy).eval(), (torch.randn(4, 12),)


def samples():
    torch.manual_seed(1)
    return [(torch.randn(4, 12),) for _ in range(3)]
