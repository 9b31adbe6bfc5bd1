"""A queue of past audio is a registered buffer that forward assigns anew; ONNX keeps no state."""
import torch
from torch import nn


class Context(nn.Module):
    def __init__(self, length):
        super().__init__()
        self.register_buffer("past", torch.zeros(1, 1, length))

    def forward(self, chunk):
        return torch.cat([self.past, chunk], -1)


def build():
    torch.manual_seed(0)
    model = nn.Sequential(Context(8), nn.Conv1d(1, 4, 9), nn.ELU(), nn.Conv1d(4, 1, 1))
    return model.eval(), (torch.randn(1, 1, 16),)


def samples():
    return [(chunk,) for chunk in torch.randn(3, 1, 1, 16, generator=torch.Generator().manual_seed(1))]
