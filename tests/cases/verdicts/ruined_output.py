"""One huge channel, which the next layer ignores, takes the whole range of int8."""
import torch
from torch import nn


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 10))
    model[0].bias.data[0] = 3000
    model[1].weight.data[:, 0] = 0
    return model.eval(), (torch.randn(16, 16),)
