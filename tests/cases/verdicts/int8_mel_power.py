"""The mel filters see a power spectrum in int8, so quiet bands are zero before the logarithm."""

import torch
import torch.nn.functional as F
from torch import nn


class LogMel(nn.Module):
    def __init__(self, bins, bands):
        super().__init__()
        centres = torch.linspace(2, bins - 3, bands)[:, None]
        self.register_buffer("filters", F.relu(1 - (torch.arange(bins) - centres).abs() / 4))

    def forward(self, magnitudes):
        power = magnitudes.square()
        mel = F.linear(power, self.filters)
        return torch.log10(mel.clamp(min=1e-7))


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = LogMel(65, 16)
        self.conv = nn.Conv1d(16, 24, 3)
        self.hidden = nn.Linear(24, 24)
        self.words = nn.Linear(24, 8)

    def forward(self, magnitudes):
        x = F.relu(self.conv(self.front(magnitudes).transpose(1, 2)))
        return self.words(F.relu(self.hidden(x.transpose(1, 2))))


def build():
    torch.manual_seed(0)
    tilt = torch.logspace(1, -2, 65)
    return Keywords().eval(), (tilt * torch.randn(2, 30, 65).abs(),)
