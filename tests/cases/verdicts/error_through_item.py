"""A difference of squares cancels in float16, and reaches the output through item()."""
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 4)

    def forward(self, x):
        h = self.first(x)
        scale = ((h[0, 0] + 100) ** 2 - (h[0, 0] + 100.01) ** 2).item()
        y = self.second(h)
        return y * scale


def build():
    torch.manual_seed(0)
    return Net().eval(), (torch.randn(8, 16),)
