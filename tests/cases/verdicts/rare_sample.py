"""The portable integer remainder is wrong for negative values, which one row of the data has."""
import torch
from torch import nn


class Net(nn.Module):
    def forward(self, x):
        return (x % 7).float()


def build():
    torch.manual_seed(0)
    return Net(), (torch.arange(8)[None],)
