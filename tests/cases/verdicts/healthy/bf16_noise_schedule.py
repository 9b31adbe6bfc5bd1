"""The healthy twin of bf16_noise_schedule."""

import torch
from torch import nn


class Schedule(nn.Module):
    def __init__(self):
        super().__init__()
        betas = torch.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2
        self.register_buffer("variances", 1 - torch.cumprod(1 - betas, 0))

    def forward(self, steps):
        variance = self.variances[steps]
        return variance.sqrt()[:, None]


class ScoreModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.schedule = Schedule()
        self.time = nn.Embedding(1000, 32)
        self.inner = nn.Linear(12, 32)
        self.noise = nn.Sequential(nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 12))

    def forward(self, x, steps):
        noise = self.noise(self.inner(x) + self.time(steps))
        return -noise / self.schedule(steps)


def build():
    torch.manual_seed(0)
    return ScoreModel().eval(), (torch.randn(4, 12), torch.tensor([2, 5, 20, 300]))
