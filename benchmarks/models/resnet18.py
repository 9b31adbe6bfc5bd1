"""Pretrained ResNet-18 on a synthetic image with the smooth structure of a photograph."""

import timm
import torch
import torch.nn.functional as F


def build():
    torch.manual_seed(0)
    octaves = [
        F.interpolate(torch.randn(1, 3, size, size), size=224, mode="bicubic") / size**0.5
        for size in (4, 14, 56)
    ]
    image = sum(octaves)
    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), (image / image.std(),)
