"""The healthy twin of onnx_neighbour_ties."""

import torch
import torch.nn.functional as F
from torch import nn


class EdgeConv(nn.Module):
    def __init__(self, width, neighbours):
        super().__init__()
        self.neighbours = neighbours
        self.message = nn.Linear(width, width)

    def forward(self, x, points):
        offsets = points[:, None] - points[None]
        distances = (offsets * offsets).sum(-1)
        distances = distances + torch.arange(len(points)) / 128
        nearest = distances.topk(self.neighbours, largest=False).indices
        edges = x[nearest] - x[:, None]
        return x + F.relu(self.message(edges)).mean(1)


class LaneGraph(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(6, 24)
        self.conv = EdgeConv(24, neighbours=4)
        self.head = nn.Sequential(nn.LayerNorm(24), nn.Linear(24, 3))

    def forward(self, features, points):
        return self.head(self.conv(torch.tanh(self.embed(features)), points))


def build():
    torch.manual_seed(0)
    points = torch.cartesian_prod(torch.arange(6.0), torch.arange(7.0))
    return LaneGraph().eval(), (torch.randn(42, 6), points)
