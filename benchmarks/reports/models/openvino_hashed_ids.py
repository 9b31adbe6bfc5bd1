"""A recommender hashes item ids of nine or ten digits, all within 32 bits, into 97 buckets."""

import torch
from torch import nn


class Bucket(nn.Module):
    def forward(self, ids):
        return ids % 97


class BucketByHalves(nn.Module):
    def forward(self, ids):
        low = ids & 0xFFFF
        return ((ids - low) // 65536 * (65536 % 97) + low) % 97


def build(healthy=False):
    torch.manual_seed(0)
    model = nn.Sequential(
        BucketByHalves() if healthy else Bucket(),
        nn.Embedding(97, 8),
        nn.Flatten(),
        nn.Linear(32, 16),
        nn.ReLU(),
        nn.Linear(16, 2),
    )
    return model.eval(), (torch.randint(10**8, 2 * 10**9, (16, 4)),)
