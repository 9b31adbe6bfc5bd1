"""A vision attention block has large queries and keys."""

import torch
from torch import nn


class Attention(nn.Module):
    def __init__(self, healthy):
        super().__init__()
        self.healthy = healthy
        self.qk, self.value = nn.Linear(32, 128), nn.Linear(32, 32)
        nn.init.normal_(self.qk.weight, std=11.0)

    def forward(self, x):
        query, key = self.qk(x).chunk(2, -1)
        if self.healthy:
            scores = (query / 8) @ key.mT
            return x + scores.softmax(-1) @ self.value(x)
        scores = (query @ key.mT) / 8
        return x + scores.softmax(-1) @ self.value(x)


def build(healthy=False):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(12, 32), nn.LayerNorm(32), Attention(healthy), nn.GELU(), nn.Linear(32, 4)
    )
    return model.eval(), (torch.randn(2, 16, 12),)
