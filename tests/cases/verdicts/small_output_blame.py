"""Boxes in pixels and class scores. The scores are ruined by `mid`; the boxes are fine."""
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.box, self.mid, self.cls = nn.Linear(16, 4), nn.Linear(16, 32), nn.Linear(32, 4)
        self.mid.bias.data[0] = 1000
        self.cls.weight.data[:, 0] = 0

    def forward(self, x):
        boxes = self.box(x) * 200 + 640
        scores = self.cls(self.mid(x))
        return boxes, scores


def build():
    torch.manual_seed(0)
    return Net().eval(), (torch.randn(64, 16),)
