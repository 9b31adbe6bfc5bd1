"""Attention blocks on 2,048 tokens, whose scores take 128 MB each. BLOCKS sets their number."""

import os

import torch
from torch import nn

TOKENS = 2048


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(64, 192)
        self.o = nn.Linear(64, 64)

    def forward(self, x):
        q, k, v = self.qkv(x).view(1, TOKENS, 3, 8, 8).permute(2, 0, 3, 1, 4)
        attended = (q @ k.transpose(-1, -2) / 8**0.5).softmax(-1) @ v
        return x + self.o(attended.transpose(1, 2).reshape(1, TOKENS, 64))


def build():
    torch.manual_seed(0)
    blocks = [Block() for _ in range(int(os.environ.get("BLOCKS", 3)))]
    return nn.Sequential(*blocks).eval(), (torch.randn(1, TOKENS, 64),)
