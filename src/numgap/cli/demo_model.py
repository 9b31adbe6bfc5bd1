"""The model of `numgap demo`: a small ranker whose adapter scales its update through `addmm`."""

import torch
from torch import Tensor, nn


class Adapter(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, width) / width**0.5)
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        update = torch.addmm(self.bias, x, self.weight, alpha=0.1)
        return x + update


class Ranker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 32))
        self.adapter = Adapter(32)
        self.head = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 5))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.adapter(self.encoder(x)))


def build() -> tuple[nn.Module, tuple[Tensor]]:
    torch.manual_seed(0)
    return Ranker().eval(), (torch.randn(8, 12),)
