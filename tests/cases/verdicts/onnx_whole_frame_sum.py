"""ONNX Runtime's float32 sum over a whole flat frame drifts, and centring shows the drift."""

import torch
import torch.nn.functional as F
from torch import nn


class Contrast(nn.Module):
    def forward(self, frame):
        total = frame.sum()
        level = total / frame.numel()
        return frame / level - 1


class Inspector(nn.Module):
    def __init__(self):
        super().__init__()
        self.contrast = Contrast()
        self.patches = nn.Conv2d(1, 8, 16, stride=16, bias=False)
        self.mix = nn.Conv2d(8, 8, 3, padding=1, bias=False)
        self.defects = nn.Conv2d(8, 1, 1, bias=False)

    def forward(self, frame):
        x = F.relu(self.patches(self.contrast(frame)))
        return self.defects(F.relu(self.mix(x)))


def build():
    torch.manual_seed(0)
    frame = torch.full((1, 1, 1536, 2048), 0.7)
    frame[..., 600:760, 900:1100] -= 0.2 * torch.rand(160, 200)
    return Inspector().eval(), (frame,)
