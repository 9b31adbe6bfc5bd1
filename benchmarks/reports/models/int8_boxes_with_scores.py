"""A detector's head yields boxes in pixels and class scores for each cell."""

import torch
from torch import nn


class Detector(nn.Module):
    def __init__(self, healthy):
        super().__init__()
        self.healthy = healthy
        self.body = nn.Sequential(
            nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU()
        )
        self.box, self.cls = nn.Conv2d(16, 4, 1), nn.Conv2d(16, 3, 1)
        self.cls.weight.data *= 8

    def forward(self, image):
        features = self.body(image)
        boxes = self.box(features).sigmoid() * 640
        scores = self.cls(features).sigmoid()
        if self.healthy:
            return boxes, scores
        rows = torch.cat([boxes, scores], 1)
        return rows[:, :4], rows[:, 4:]


def build(healthy=False):
    torch.manual_seed(0)
    return Detector(healthy).eval(), (torch.randn(2, 3, 24, 24),)
