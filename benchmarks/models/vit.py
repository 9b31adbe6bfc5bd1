"""Pretrained ViT-Base on a synthetic image with the smooth structure of a photograph."""

import torch
import torch.nn.functional as F
from transformers import AutoModelForImageClassification

NAME = "google/vit-base-patch16-224"


class Logits(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = AutoModelForImageClassification.from_pretrained(NAME)

    def forward(self, image):
        return self.model(pixel_values=image).logits


def build():
    torch.manual_seed(0)
    octaves = [
        F.interpolate(torch.randn(1, 3, size, size), size=224, mode="bicubic") / size**0.5
        for size in (4, 14, 56)
    ]
    image = sum(octaves)
    return Logits().eval(), (image / image.abs().max(),)
