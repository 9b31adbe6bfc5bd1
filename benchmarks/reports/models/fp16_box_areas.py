"""A rescoring network weighs detections by how much their boxes overlap."""

import torch
from torch import nn


class Rescore(nn.Module):
    def __init__(self, healthy):
        super().__init__()
        self.healthy = healthy
        self.embed = nn.Sequential(nn.Linear(8, 16), nn.ReLU())
        self.head = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 2))

    def forward(self, features, boxes):
        if self.healthy:
            boxes = boxes / 1024
        start, end = boxes[:, :2], boxes[:, 2:]
        sides = (end[:, None].minimum(end) - start[:, None].maximum(start)).clamp(min=0)
        shared = sides[..., 0] * sides[..., 1]
        area = (end[:, 0] - start[:, 0]) * (end[:, 1] - start[:, 1])
        overlap = shared / (area[:, None] + area - shared)
        return self.head(overlap @ self.embed(features))


def build(healthy=False):
    torch.manual_seed(0)
    start = torch.rand(12, 2) * 300
    boxes = torch.cat([start, start + 60 + torch.rand(12, 2) * 340], 1)
    return Rescore(healthy).eval(), (torch.randn(12, 8), boxes)
