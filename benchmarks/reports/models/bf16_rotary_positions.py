"""An attention layer with rotary positions reads 768 tokens."""

import torch
from torch import nn
from torch.nn import functional as F


class Rotary(nn.Module):
    def __init__(self, healthy):
        super().__init__()
        self.healthy = healthy
        self.qkv = nn.Linear(16, 48)
        self.qkv.weight.data *= 3
        self.register_buffer("rates", 1000 ** -(torch.arange(8) / 8))

    def angles(self, length):
        if self.healthy:
            return torch.arange(length)[:, None] * 1000 ** -(torch.arange(8) / 8)
        return torch.arange(length).to(self.rates.dtype)[:, None] * self.rates

    def forward(self, x):
        query, key, value = self.qkv(x).chunk(3, -1)
        angles = self.angles(x.shape[1]).repeat(1, 2)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        query = query * cos + torch.cat([-query[..., 8:], query[..., :8]], -1) * sin
        key = key * cos + torch.cat([-key[..., 8:], key[..., :8]], -1) * sin
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)


def build(healthy=False):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(200, 16), nn.LayerNorm(16), Rotary(healthy), nn.Linear(16, 8)
    )
    return model.eval(), (torch.randint(200, (1, 768)),)
