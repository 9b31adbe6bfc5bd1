"""A RepVGG block, whose normalized identity branch has seen some channels that never fire."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, variance, merge):
        super().__init__()
        self.merge = merge
        self.conv = nn.Conv2d(16, 16, 3, padding=1)
        self.register_buffer("gain", 0.2 * (variance + 1e-5).rsqrt())
        if merge:
            self.conv.weight.data[:, :, 1, 1] += self.gain.diag()

    def forward(self, x):
        if self.merge:
            return self.conv(x)
        return self.conv(x) + x * self.gain[:, None, None]


def build(healthy=False):
    torch.manual_seed(0)
    image = torch.randn(2, 3, 16, 16)
    stem = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU())
    stem[0].bias.data[::3] = -4
    block = Block(stem(image).detach().var((0, 2, 3)), merge=not healthy)
    model = nn.Sequential(stem, block, nn.SiLU(), nn.Conv2d(16, 8, 3), nn.Tanh())
    return model.eval(), (image,)
