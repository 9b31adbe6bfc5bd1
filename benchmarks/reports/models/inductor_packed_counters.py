"""A ranker also reports pairs of counters packed into 64-bit words, and resets some words."""

import torch
from torch import nn


class Ranker(nn.Module):
    def __init__(self, healthy):
        super().__init__()
        self.healthy = healthy
        self.register_buffer(
            "words", torch.randint(1, 30, (4, 16), dtype=torch.int32).view(torch.int64)
        )
        self.embed = nn.Sequential(nn.Linear(12, 16), nn.ReLU())
        self.head = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4))

    def forward(self, x):
        if self.healthy:
            packed = self.words * 2 + (1 << 32) + 1
        else:
            halves = self.words.view(torch.int32) * 2
            packed = halves.add_(1).view(torch.int64)
        self.words[:, 2:6] = 0
        return self.head(self.embed(x)), packed


def build(healthy=False):
    torch.manual_seed(0)
    return Ranker(healthy).eval(), (torch.randn(4, 12),)
