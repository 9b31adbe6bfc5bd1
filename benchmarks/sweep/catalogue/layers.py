"""Norms, convolutions, matrix products and attention."""

import torch
import torch.nn.functional as F
from entries import Entry, flags, integers, normal, weight, within
from torch import nn

ROWS, SEQUENCE, IMAGE = normal(6, 16), normal(2, 8, 16), normal(2, 8, 9, 10)
HEADS = normal(1, 4, 6, 8)
attend = F.scaled_dot_product_attention

NORMS = [
    Entry("batch_norm", nn.BatchNorm2d(8, eps=0.1), IMAGE),
    Entry("batch_norm_1d", nn.BatchNorm1d(8), SEQUENCE),
    Entry("batch_norm_plain", nn.BatchNorm1d(16, affine=False), ROWS),
    Entry("batch_norm_untracked", nn.BatchNorm2d(8, track_running_stats=False), IMAGE),
    Entry(
        "batch_norm_untracked_offset",
        nn.BatchNorm1d(8, track_running_stats=False),
        within(19, 21, 2, 8, 16),
    ),
    Entry("group_norm", nn.GroupNorm(2, 8, eps=1e-2), IMAGE),
    Entry("group_norm_offset", nn.GroupNorm(4, 8), within(19, 21, 2, 8, 16)),
    Entry("instance_norm", nn.InstanceNorm2d(8, affine=True), IMAGE),
    Entry("instance_norm_tracked", nn.InstanceNorm1d(8, track_running_stats=True), SEQUENCE),
    Entry("layer_norm", nn.LayerNorm(16, eps=1e-12), SEQUENCE),
    Entry("layer_norm_offset", nn.LayerNorm(16), within(19, 21, 2, 8, 16)),
    Entry("layer_norm_two_dims", nn.LayerNorm((9, 10), eps=0.1, bias=False), IMAGE),
    Entry("local_response_norm", nn.LocalResponseNorm(4, alpha=0.1, k=2), SEQUENCE),
    Entry("rms_norm", nn.RMSNorm(16, eps=1e-5), SEQUENCE),
    Entry("rms_norm_default_eps", nn.RMSNorm((8, 16), elementwise_affine=False), SEQUENCE),
]

CONVOLUTIONS = [
    Entry("conv1d", nn.Conv1d(8, 6, 3, stride=2, padding=2, dilation=2), SEQUENCE),
    Entry("conv1d_depthwise", nn.Conv1d(8, 8, 4, groups=8, padding=3), SEQUENCE),
    Entry("conv1d_transposed", nn.ConvTranspose1d(8, 4, 4, 2, 1, output_padding=1), SEQUENCE),
    Entry("conv2d_circular", nn.Conv2d(8, 4, 3, padding=1, padding_mode="circular"), IMAGE),
    Entry("conv2d_dilated", nn.Conv2d(8, 4, (3, 2), (1, 2), (2, 0), (2, 3)), IMAGE),
    Entry("conv2d_grouped", nn.Conv2d(8, 6, 3, groups=2, bias=False), IMAGE),
    Entry("conv2d_multiplier", nn.Conv2d(8, 16, 3, stride=2, padding=1, groups=8), IMAGE),
    Entry("conv2d_one_channel", nn.Conv2d(1, 4, 3), normal(2, 1, 9, 10)),
    Entry("conv2d_pointwise", nn.Conv2d(8, 16, 1, stride=2, padding=1), IMAGE),
    Entry("conv2d_same_even", nn.Conv2d(8, 4, (2, 4), padding="same"), IMAGE),
    Entry("conv2d_wide", nn.Conv2d(32, 32, 3, padding=1), normal(1, 32, 8, 8)),
    Entry("conv2d_given_weight", lambda x, w: F.conv2d(x, w), IMAGE, normal(4, 8, 3, 3)),
    Entry("conv3d", nn.Conv3d(2, 4, (2, 3, 3), (1, 2, 1), (0, 1, 1)), normal(1, 2, 4, 6, 5)),
    Entry("transposed", nn.ConvTranspose2d(8, 4, 3, 2, 1, output_padding=(1, 0)), IMAGE),
    Entry("transposed_depthwise", nn.ConvTranspose2d(8, 8, 4, 2, 1, groups=8), IMAGE),
    Entry("transposed_dilated", nn.ConvTranspose2d(8, 8, 3, (2, 1), dilation=2), IMAGE),
    Entry("transposed_grouped", nn.ConvTranspose2d(8, 6, 2, 2, groups=2), IMAGE),
    Entry("transposed_sparse", nn.ConvTranspose2d(8, 4, 2, 3), IMAGE),
]

PRODUCTS = [
    Entry("addmm_beta", lambda b, w, x: b.addmm(x, w, beta=0.5), weight(8), weight(16, 8), ROWS),
    Entry("addmm_column", lambda b, w, x: b.addmm(x, w), weight(6, 1), weight(16, 6), ROWS),
    Entry("addmm_given", lambda b, x, y: b.addmm(x, y.T, alpha=2), normal(6, 6), ROWS, ROWS),
    Entry(
        "baddbmm",
        lambda b, x, y: b.baddbmm(x, y.mT, beta=0.5, alpha=2),
        normal(8, 8),
        SEQUENCE,
        SEQUENCE,
    ),
    Entry("einsum", lambda x, y: torch.einsum("bik,jk->jbi", x, y), SEQUENCE, ROWS),
    Entry("embedding", nn.Embedding(20, 8, padding_idx=3), integers(0, 20, 2, 9)),
    Entry("gru", lambda gru, x: gru(x)[0], nn.GRU(16, 4), normal(2, 2, 16)),
    Entry("linear", nn.Linear(16, 9), SEQUENCE),
    Entry("linear_given_bias", lambda w, x, b: F.linear(x, w, b), weight(8, 16), ROWS, normal(8)),
    Entry("linear_one_output", nn.Linear(10, 1, bias=False), IMAGE),
    Entry("linear_vector", nn.Linear(16, 9), normal(16)),
    Entry("lstm", lambda lstm, x: lstm(x)[0], nn.LSTM(16, 4, batch_first=True), normal(2, 2, 16)),
    Entry("matmul_broadcast", lambda x, y: x @ y, normal(2, 1, 4, 5), normal(3, 5, 6)),
    Entry("matmul_square_weight", lambda w, x: x @ w, weight(16, 16), ROWS),
    Entry("matmul_transposed_vector", lambda x, v: x.T @ v, ROWS, normal(6)),
    Entry("matmul_vector_first", lambda v, x: v @ x.mT, normal(16), SEQUENCE),
    Entry("matmul_weight_first", lambda w, x: w @ x, weight(5, 8), SEQUENCE),
    Entry("outer", lambda x, y: x.outer(y), normal(7), normal(9)),
]

_SOME_ROWS_HIDDEN = flags(6, 6).then(lambda m: m & (torch.arange(6) > 0)[:, None])
ATTENTION = [
    Entry("attention_added_mask", attend, HEADS, HEADS, HEADS, normal(6, 6)),
    Entry(
        "attention_causal",
        lambda q, k, v: attend(q[:, :, :4], k, v, is_causal=True, scale=0.2),
        *[HEADS] * 3,
    ),
    Entry(
        "attention_grouped",
        lambda q, k, v: attend(q, k, v, enable_gqa=True),
        HEADS,
        *[normal(1, 2, 6, 8)] * 2,
    ),
    Entry("attention_hidden_row", attend, HEADS, HEADS, HEADS, _SOME_ROWS_HIDDEN),
    Entry(
        "attention_written_out",
        lambda q, k, v, m: (q @ k.mT / 3).masked_fill(m, -1e4).softmax(-1) @ v,
        *[HEADS] * 3,
        flags(6, 6).then(lambda m: m.triu(1)),
    ),
    Entry(
        "attention_other_axis",
        lambda q, k, v: (q @ k.mT / 3).softmax(-2) @ v,
        *[HEADS] * 3,
    ),
    Entry(
        "multihead",
        lambda layer, x: layer(x, x, x, need_weights=False)[0],
        nn.MultiheadAttention(16, 2),
        normal(5, 2, 16),
    ),
]
