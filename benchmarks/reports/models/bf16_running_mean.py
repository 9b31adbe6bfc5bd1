"""A streaming front end subtracts the mean of all frames so far from a signal whose level rises."""

import torch
from torch import nn


class Centre(nn.Module):
    def __init__(self, healthy):
        super().__init__()
        self.healthy = healthy
        self.register_buffer("mean", torch.zeros(8))
        self.register_buffer("total", torch.zeros(8, dtype=torch.int64))
        self.register_buffer("seen", torch.tensor(0))

    def forward(self, frames):
        for frame in frames:
            self.seen += 1
            if self.healthy:
                self.total += (frame.float() * 65536).long()
                self.mean.copy_(self.total / (self.seen * 65536))
            else:
                self.mean.copy_(self.mean + (frame - self.mean) / self.seen)
        return frames - self.mean


def build(healthy=False):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Softplus(), Centre(healthy), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4)
    )
    return model.eval(), samples()[0]


def samples():
    noise = torch.randn(40, 16, 8, generator=torch.Generator().manual_seed(1))
    return [(10 + step / 10 + noise[step] / 2,) for step in range(40)]
