"""XNNPACK drops addmm's alpha, which an example of zeros cannot show."""
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(16, 8)), nn.Parameter(torch.zeros(8))

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight, alpha=0.1)


def build():
    torch.manual_seed(0)
    return Net().eval(), (torch.zeros(4, 16),)
