"""The model branches on a dynamic size, and no sample takes the other way."""
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        y = self.linear(x)
        return y * 2 if x.shape[0] > 10 else y


def build():
    torch.manual_seed(0)
    return Net().eval(), (torch.randn(4, 8),)


def dynamic_shapes():
    return ({0: torch.export.Dim.AUTO},)
