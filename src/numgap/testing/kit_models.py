"""The small models that the conformance kit gives a target."""

from __future__ import annotations

import torch
from torch import Tensor, nn


class Layers(nn.Module):
    """Common layers, an integer keyword input and nested outputs."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3, padding=1)
        self.embed = nn.Embedding(10, 8)
        self.hidden = nn.Linear(8, 16)
        self.norm = nn.LayerNorm(16)
        self.head = nn.Linear(16, 4)

    def forward(self, image: Tensor, *, ids: Tensor) -> dict[str, Tensor]:
        pixels = torch.sigmoid(self.conv(image)).flatten(2).transpose(1, 2)
        features = torch.tanh(self.hidden(pixels + self.embed(ids)))
        return {"scores": self.head(self.norm(features)), "pooled": features.mean(1)}

    @staticmethod
    def sample() -> dict[str, Tensor]:
        return {"image": torch.randn(2, 3, 4, 4), "ids": torch.randint(10, (2, 16))}


class Memory(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.total: Tensor
        self.register_buffer("total", torch.zeros(4, 8))

    def forward(self, x: Tensor) -> Tensor:
        self.total.add_(x)
        return self.total * 0.5


def remembering() -> nn.Module:
    return nn.Sequential(nn.Linear(8, 8), Memory(), nn.Linear(8, 4)).eval()
