"""The model writes into its caller's cache, which an ONNX file cannot do."""
import torch
from torch import nn


class Net(nn.Module):
    def forward(self, x, cache):
        cache[:, 1] = x
        return cache.sum(1)


def build():
    torch.manual_seed(0)
    return Net(), (torch.randn(1, 4), torch.zeros(1, 3, 4))
