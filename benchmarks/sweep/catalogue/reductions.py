"""Reductions, scans and sorting, and sums that are long enough for their order to matter."""

import torch
import torch.nn.functional as F
from entries import Entry, flags, normal, positive, weight, within
from torch import nn

X, IMAGE = normal(6, 9, 20), normal(2, 6, 5, 7)

REDUCTIONS = [
    Entry("amax", lambda x: x.amax((0, 2), keepdim=True), X),
    Entry("amin", lambda x: x.amin(1), X),
    Entry("any", lambda m: m.any(1), flags(30, 2)),
    Entry("argmax", lambda x: x.argmax(-1), X),
    Entry("argmin_flat", lambda x: x.argmin(), X),
    Entry("cosine_similarity", lambda x, y: F.cosine_similarity(x, y, -1, 1e-2), X, X),
    Entry("cumsum", lambda x: x.cumsum(1), X),
    Entry("logsumexp", lambda x: x.logsumexp(-1), X),
    Entry("max_indices", lambda x: x.max(1).indices, X),
    Entry("mean_all", lambda x: x.mean(), X),
    Entry("mean_channels", lambda x: x.mean(1, keepdim=True), IMAGE),
    Entry("mean_spatial", lambda x: x.mean((-1, -2), keepdim=True), IMAGE),
    Entry("mean_spatial_dropped", lambda x: x.mean((2, 3)), IMAGE),
    Entry("norm_1", lambda x: x.norm(1, 1), X),
    Entry("norm_3", lambda x: x.norm(3, -1), X),
    Entry("norm_inf", lambda x: x.norm(torch.inf, -1), X),
    Entry("normalize", lambda x: F.normalize(x, dim=1, eps=1e-2), X),
    Entry("prod", lambda x: x.prod(1), X),
    Entry("std_correction", lambda x: x.std(1, correction=2), X),
    Entry("sum_dims", lambda x: x.sum((0, -1)), X),
    Entry("topk_indices", lambda x: x.topk(3, 1).indices, X),
    Entry("topk_smallest", lambda x: x.topk(4, largest=False).values, X),
    Entry("var", lambda x: x.var((1, 2)), X),
    Entry("var_offset", lambda x: x.var(-1, correction=0), within(99, 101, 6, 9, 20)),
]

LONG_SUMS = [
    Entry("long_avg_pool", nn.AdaptiveAvgPool2d(1), positive(1, 3, 96, 96)),
    Entry("long_conv", nn.Conv2d(256, 4, 3), positive(1, 256, 4, 4)),
    Entry("long_cumsum", lambda x: x.cumsum(1), positive(2, 4096)),
    Entry("long_dot", lambda x, y: x @ y, positive(2, 8192), positive(8192, 2)),
    Entry("long_group_norm", nn.GroupNorm(2, 4), positive(1, 4, 48, 48)),
    Entry("long_layer_norm", nn.LayerNorm(4096), positive(2, 4096)),
    Entry("long_linear", lambda w, x: F.linear(x, w), weight(8, 4096), normal(2, 4096)),
    Entry("long_log_softmax", nn.LogSoftmax(-1), normal(1, 50000)),
    Entry("long_rms_norm", nn.RMSNorm(8192), within(0.99, 1.01, 2, 8192)),
    Entry("long_mean_of_equals", lambda x: x.mean(1), within(0.1, 0.1, 2, 20000)),
    Entry("long_norm", lambda x: x.norm(dim=1), normal(2, 16384)),
    Entry("long_softmax", nn.Softmax(-1), normal(1, 16384)),
    Entry("long_sum", lambda x: x.sum(), normal(30000)),
    Entry("long_sum_down", lambda x: x.sum(0), positive(8192, 3)),
    Entry("long_var", lambda x: x.var(1), positive(2, 8192)),
]
