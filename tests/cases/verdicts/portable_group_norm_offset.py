"""The portable group norm takes its variance as E[x*x] - E[x]**2, which cancels on an offset."""

import torch
import torch.nn.functional as F
from torch import nn


class Barometer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.GroupNorm(3, 3)
        self.conv = nn.Conv1d(3, 12, 7, stride=2)
        self.down = nn.Conv1d(12, 12, 5, stride=2)
        self.events = nn.Conv1d(12, 4, 1)

    def forward(self, hectopascals):
        x = self.norm(hectopascals)
        x = F.relu(self.conv(x))
        x = F.relu(self.down(x))
        return self.events(x)


def build():
    torch.manual_seed(0)
    return Barometer().eval(), (1013 + 2 * torch.randn(2, 3, 512),)
