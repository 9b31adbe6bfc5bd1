"""Pooling, resizing and padding."""

import torch.nn.functional as F
from entries import Entry, normal, within
from torch import nn

LINE, IMAGE, GRID = normal(2, 4, 11), normal(1, 4, 9, 10), within(-1.3, 1.3, 1, 5, 6, 2)

POOLING = [
    Entry("adaptive_avg", nn.AdaptiveAvgPool2d((3, 5)), IMAGE),
    Entry("adaptive_avg_uneven", nn.AdaptiveAvgPool2d((4, 3)), IMAGE),
    Entry("adaptive_max", nn.AdaptiveMaxPool2d((3, 2)), IMAGE),
    Entry("avg_pool1d", nn.AvgPool1d(3, 2, 1), LINE),
    Entry("avg_pool_ceil", nn.AvgPool2d(2, ceil_mode=True, count_include_pad=False), IMAGE),
    Entry("avg_pool_ceil_padded", nn.AvgPool2d(3, 2, 1, ceil_mode=True), IMAGE),
    Entry("avg_pool_divisor", nn.AvgPool2d(2, divisor_override=3), IMAGE),
    Entry("avg_pool_pad_counted", nn.AvgPool2d(3, 1, 1), IMAGE),
    Entry("avg_pool_pad_skipped", nn.AvgPool2d((3, 2), 2, (1, 0), count_include_pad=False), IMAGE),
    Entry("lp_pool", nn.LPPool2d(2, 2), IMAGE),
    Entry("max_pool1d", nn.MaxPool1d(3, 2, 1), LINE),
    Entry("max_pool_ceil", nn.MaxPool2d(3, 2, ceil_mode=True), IMAGE),
    Entry("max_pool_ceil_padded", nn.MaxPool2d(2, 2, 1, ceil_mode=True), IMAGE),
    Entry("max_pool_dilated", nn.MaxPool2d((2, 3), (1, 2), 1, dilation=2), IMAGE),
    Entry("max_pool_indices", lambda x: F.max_pool2d(x, 2, return_indices=True)[1], IMAGE),
]

RESIZING = [
    Entry("bicubic", nn.Upsample((12, 7), mode="bicubic"), IMAGE),
    Entry("bilinear", nn.Upsample((13, 7), mode="bilinear"), IMAGE),
    Entry(
        "bilinear_antialias",
        lambda x: F.interpolate(x, (4, 5), mode="bilinear", antialias=True),
        IMAGE,
    ),
    Entry("bilinear_corners", nn.Upsample(None, 2, "bilinear", align_corners=True), IMAGE),
    Entry("bilinear_fraction", nn.Upsample(None, 1.7, "bilinear"), IMAGE),
    Entry("bilinear_long", nn.Upsample((2, 701), mode="bilinear"), normal(1, 1, 2, 300)),
    Entry("bilinear_to_one", nn.Upsample((1, 4), mode="bilinear"), IMAGE),
    Entry("grid_sample", lambda x, g: F.grid_sample(x, g, align_corners=False), IMAGE, GRID),
    Entry(
        "grid_sample_reflected",
        lambda x, g: F.grid_sample(x, g, "nearest", "reflection", align_corners=True),
        IMAGE,
        GRID,
    ),
    Entry("linear_1d", nn.Upsample(17, mode="linear"), LINE),
    Entry("nearest", nn.Upsample(None, (2, 3)), IMAGE),
    Entry("nearest_exact", nn.Upsample((6, 15), mode="nearest-exact"), IMAGE),
    Entry("nearest_fraction", nn.Upsample(None, 1.7), IMAGE),
    Entry("nearest_size", nn.Upsample((7, 14)), IMAGE),
    Entry("pixel_shuffle", nn.PixelShuffle(2), normal(1, 8, 3, 4)),
    Entry("pixel_unshuffle", nn.PixelUnshuffle(2), normal(1, 2, 4, 6)),
]

PADDING = [
    Entry("pad_channels", lambda x: F.pad(x, (0, 1, 2, 0, 1, 2), value=-1.5), IMAGE),
    Entry("pad_circular", lambda x: F.pad(x, (2, 1), "circular"), LINE),
    Entry("pad_negative", lambda x: F.pad(x, (-1, 2, 1, -2)), IMAGE),
    Entry("pad_reflect", lambda x: F.pad(x, (1, 3, 2, 0), "reflect"), IMAGE),
    Entry("pad_replicate", lambda x: F.pad(x, (0, 3), "replicate"), LINE),
    Entry("unfold_patches", nn.Unfold(2, dilation=2, padding=1, stride=3), IMAGE),
]
