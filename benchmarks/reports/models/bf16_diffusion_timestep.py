"""A denoiser is modulated by a sinusoidal embedding of its timestep."""

import torch
from torch import nn
from torch.nn import functional as F


class Denoiser(nn.Module):
    def __init__(self, healthy):
        super().__init__()
        self.healthy = healthy
        self.inner, self.outer = nn.Linear(8, 32), nn.Linear(32, 8)
        self.time = nn.Sequential(nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 32))

    def position(self, step, like):
        if self.healthy:
            return step.float()
        return step.to(like.dtype)

    def forward(self, x, step):
        rates = 10000 ** -(torch.arange(16) / 16)
        angles = self.position(step, x).float()[:, None] * rates
        waves = torch.cat([angles.sin(), angles.cos()], -1).to(x.dtype)
        return self.outer(F.silu(self.inner(x)) * self.time(waves) * 8)


def build(healthy=False):
    torch.manual_seed(0)
    return Denoiser(healthy).eval(), (torch.randn(16, 8), torch.randint(500, 1000, (16,)))
