"""Layers that share their lines, so that a line alone does not say which layer is meant."""

import torch
from torch import nn


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(8, 8)

    def forward(self, x):
        return x + self.mix(x)

    def mix(self, x):
        return self.dense(x).tanh().sin().mul(0.5)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.ModuleList(Layer() for _ in range(12))

    def forward(self, x):
        for layer in self.layer:
            x = layer(x)
        return x


def build():
    torch.manual_seed(0)
    return Encoder().eval(), (torch.randn(4, 8),)
