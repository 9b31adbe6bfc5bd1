"""The interpreter's operators against PyTorch, through real conversions at float32."""

import functools

import pytest
import torch
import torch.nn.functional as F
from coreml_support import lowering
from torch import nn

import numgap

torch.manual_seed(0)
LAYERS = nn.ModuleDict(
    {
        "linear": nn.Linear(6, 3),
        "conv": nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2), groups=2),
        "conv_same": nn.Conv2d(4, 2, (2, 3), padding="same"),
        "conv_reflect": nn.Conv2d(4, 2, 3, padding=2, padding_mode="reflect"),
        "conv1d": nn.Conv1d(4, 3, 3, 2),
        "conv3d": nn.Conv3d(2, 2, 2, padding=1),
        "deconv": nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2),
        "deconv1d": nn.ConvTranspose1d(4, 2, 3, 2, dilation=2),
        "batch_norm": nn.BatchNorm2d(4),
        "instance_norm": nn.InstanceNorm2d(4, affine=True),
        "group_norm": nn.GroupNorm(2, 4),
        "layer_norm": nn.LayerNorm((5, 6)),
        "prelu": nn.PReLU(4),
        "embedding": nn.Embedding(5, 3),
        "lstm": nn.LSTM(6, 3),
        "bilstm": nn.LSTM(6, 3, bidirectional=True),
        "gru": nn.GRU(6, 3),
        "rnn": nn.RNN(6, 3),
        "attention": nn.MultiheadAttention(6, 2, batch_first=True),
    }
).eval()
for tensor in LAYERS.state_dict().values():
    if tensor.is_floating_point():
        tensor.uniform_(0.2, 1)

UNARY = "abs acos asin atan atanh ceil cos cosh erf exp floor neg relu round sigmoid sign"
UNARY += " sin sinh square tan tanh"
ACTIVATIONS = "elu gelu hardsigmoid hardswish hardtanh leaky_relu mish relu6 selu silu softplus"
ACTIVATIONS += " softsign"
BINARY = "add sub mul div maximum minimum eq ne gt ge lt le remainder floor_divide atan2"

# Each takes the layers, two tensors of the shape [2, 4, 5, 6] and three indices below 4.
CASES = {
    **{n: lambda m, x, y, i, n=n: getattr(torch, n)(x.clamp(-0.9, 0.9)) for n in UNARY.split()},
    **{n: lambda m, x, y, i, n=n: getattr(F, n)(x * 4) for n in ACTIVATIONS.split()},
    **{n: lambda m, x, y, i, n=n: getattr(torch, n)(x, y) for n in BINARY.split()},
    **{n: lambda m, x, y, i, n=n: m[n](x) for n in LAYERS if "norm" in n or n == "prelu"},
    **{n: lambda m, x, y, i, n=n: m[n](x) for n in ("linear", "conv", "conv_same", "deconv")},
    "conv_reflect": lambda m, x, y, i: m.conv_reflect(x),
    "conv1d": lambda m, x, y, i: m.conv1d(x[:, :, 0]),
    "conv3d": lambda m, x, y, i: m.conv3d(x[None]),
    "deconv1d": lambda m, x, y, i: m.deconv1d(x[:, :, 0]),
    "embedding": lambda m, x, y, i: m.embedding(i),
    "attention": lambda m, x, y, i: m.attention(x[0], y[0], y[1])[0],
    **{n: lambda m, x, y, i, n=n: m[n](x[0])[0] for n in ("lstm", "bilstm", "gru", "rnn")},
    "exp2": lambda m, x, y, i: 2**x,
    "unfold": lambda m, x, y, i: F.unfold(x, 2),
    "pixel_unshuffle": lambda m, x, y, i: F.pixel_unshuffle(x[:, :, :4], 2),
    "finite": lambda m, x, y, i: x.isnan() | x.isinf(),
    "log1p": lambda m, x, y, i: x.abs().log1p() + y.expm1(),
    "roots": lambda m, x, y, i: x.abs().sqrt() + y.abs().rsqrt() + x.abs().log(),
    "pow": lambda m, x, y, i: x.abs() ** y,
    "gelu_tanh": lambda m, x, y, i: x * 0.5 * (1 + (0.79788456 * (x + 0.044715 * x**3)).tanh()),
    "softplus_beta": lambda m, x, y, i: F.softplus(x, beta=2),
    "threshold": lambda m, x, y, i: F.threshold(x, 0.5, 0.5) + F.threshold(y, 0.5, 2.0),
    "logic": lambda m, x, y, i: ((x > 0) & ~(y > 0) | (x > 1)).logical_xor(y > 1),
    "where": lambda m, x, y, i: torch.where(x > y, x, y[0]).masked_fill(y > 1, -3),
    "integers": lambda m, x, y, i: (i - 2) // 2 * 3 + (i - 3) % 2,
    "to_integer": lambda m, x, y, i: (x * 3).to(torch.int32),
    "sums": lambda m, x, y, i: x.sum((0, 2)) + y.mean((2, 0)) + x.prod(0).amax(1) + y.amin((0, 2)),
    "whole": lambda m, x, y, i: x.sum() + y.max(),
    "norms": lambda m, x, y, i: x.norm(dim=1, keepdim=True) + y.norm(1, dim=1, keepdim=True),
    "var": lambda m, x, y, i: x.var(-1) + y.std(-1) + x.logsumexp(-1),
    "any": lambda m, x, y, i: (x > 1).any(-1),
    "argmax": lambda m, x, y, i: x.argmax(1) + y.argmin(1),
    "max": lambda m, x, y, i: torch.mul(*x.max(2)),
    "topk": lambda m, x, y, i: torch.mul(*x.topk(2, 1, largest=False)),
    "sort": lambda m, x, y, i: torch.mul(*x.sort(-1, descending=True)),
    "cumsum": lambda m, x, y, i: x.cumsum(2),
    "softmax": lambda m, x, y, i: x.softmax(1) + y.log_softmax(-1),
    "normalize": lambda m, x, y, i: F.normalize(x),
    "response_norm": lambda m, x, y, i: F.local_response_norm(x, 3, 0.1),
    "matmul": lambda m, x, y, i: x.mT @ y[0] + (x[0, 0, 0] @ y[0, 0].mT).sum(),
    "einsum": lambda m, x, y, i: torch.einsum("abcd,abed->abce", x, y),
    "sdpa": lambda m, x, y, i: F.scaled_dot_product_attention(x, y, y, y[..., :5]),
    "sdpa_causal": lambda m, x, y, i: F.scaled_dot_product_attention(x, y, y, is_causal=True),
    "max_pool": lambda m, x, y, i: F.max_pool2d(x, 3, 2, 1),
    "max_pool_ceil": lambda m, x, y, i: F.max_pool2d(x, 2, 2, ceil_mode=True),
    "avg_pool": lambda m, x, y, i: F.avg_pool2d(x, 3, 2, 1),
    "avg_pool_inner": lambda m, x, y, i: F.avg_pool2d(x, 3, 2, 1, True, count_include_pad=False),
    "avg_pool_ceil": lambda m, x, y, i: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    "adaptive_pool": lambda m, x, y, i: F.adaptive_avg_pool2d(x, (2, 3)),
    "nearest": lambda m, x, y, i: F.interpolate(x, scale_factor=2),
    "nearest_size": lambda m, x, y, i: F.interpolate(x, (7, 8)),
    "bilinear": lambda m, x, y, i: F.interpolate(x, (7, 13), mode="bilinear"),
    "corners": lambda m, x, y, i: F.interpolate(x, None, 2, "bilinear", align_corners=True),
    "grid_sample": lambda m, x, y, i: F.grid_sample(x, y[..., :2], align_corners=False),
    "grid_mirror": lambda m, x, y, i: F.grid_sample(x, y[..., :2], "bilinear", "reflection", True),
    "pixel_shuffle": lambda m, x, y, i: F.pixel_shuffle(x, 2),
    "pad": lambda m, x, y, i: F.pad(x, (1, 2, 0, 3), value=2) + F.pad(y, (2, 1, 3, 0), "replicate"),
    "reflect": lambda m, x, y, i: F.pad(x, (1, 3, 2, 0), "reflect"),
    "layout": lambda m, x, y, i: x.permute(2, 0, 3, 1).reshape(10, 1, -1).squeeze(1)[None],
    "slices": lambda m, x, y, i: x[1, 1:, ::2, -4:-1] + y[-1, :3, 2:, 0, None],
    "flip": lambda m, x, y, i: x.flip(1, 3) + y.roll(2, -1),
    "cat": lambda m, x, y, i: torch.cat([x, y[:, :2]], 1),
    "stack": lambda m, x, y, i: torch.stack([x, y], 2),
    "split": lambda m, x, y, i: torch.sub(*x.split([1, 5], -1)) * torch.sub(*y.chunk(2))[..., 1:],
    "repeat": lambda m, x, y, i: x.repeat(1, 2, 1, 1) + y[:, :1].expand(2, 8, 5, 6),
    "triangles": lambda m, x, y, i: x.triu(1) + y.tril(),
    "index": lambda m, x, y, i: x[:, i] + y.index_select(1, i),
    "index_pairs": lambda m, x, y, i: x[0][i, i - 2],
    "gather": lambda m, x, y, i: x.gather(3, i.expand(2, 4, 5, 3)),
    "scatter": lambda m, x, y, i: x.scatter(3, i.expand(2, 4, 5, 3), y[..., :3]),
    "scatter_add": lambda m, x, y, i: x.scatter_add(3, i[[0, 1, 1]].expand(2, 4, 5, 3), y[..., :3]),
    "index_put": lambda m, x, y, i: x[0].index_put((i,), y[0, :3]),
    "slice_scatter": lambda m, x, y, i: x.slice_scatter(y[:, :2], 1, 1, 3),
    "one_hot": lambda m, x, y, i: F.one_hot(i, 4),
}
X, Y = torch.randn(2, 2, 4, 5, 6)
INPUTS = (X, Y, torch.tensor([3, 0, 2]))


# iOS 18 has its own attention, slice update and bounds on indices. iOS 15 has no unshuffle.
OLDEST = [name for name in CASES if name != "pixel_unshuffle"]
NEWEST = [
    n for n in CASES if any(w in n for w in ("sdpa", "scatter", "index", "gather", "shuffle"))
]
NEWEST += ["embedding", "topk", "argmax", "bilinear", "corners", "layout", "one_hot"]
BATCHES = {"iOS15": OLDEST, "iOS18": NEWEST}


class Batch(nn.Module):
    def __init__(self, functions):
        super().__init__()
        self.layers, self.functions = LAYERS, functions

    def forward(self, *inputs):
        return [function(self.layers, *inputs) for function in self.functions]


@functools.cache
def compared(version):
    model = Batch([CASES[name] for name in BATCHES[version]]).eval()
    return numgap.compare(model, INPUTS, target="coreml", lower=lowering(version, "FLOAT32"))


@pytest.mark.parametrize(("version", "name"), [(v, n) for v in BATCHES for n in BATCHES[v]])
def test_an_operator_gives_what_pytorch_does(version, name):
    assert compared(version).outputs[BATCHES[version].index(name)].snr_db > 105


@pytest.mark.parametrize("version", BATCHES)
def test_inner_tensors_are_tied_to_the_right_operators(version):
    result = compared(version)
    assert result.unmatched == []
    # The converter makes a batch norm of the scale and shift, and that brings an eps of its own.
    known = [("layers.group_norm", "converted")] * ("group_norm" in BATCHES[version])
    assert [(finding.module, finding.stage) for finding in result.findings] == known
    assert all("a gain of 0.99999" in finding.explanation for finding in result.findings)
    inside = [site for site in result.sites if (site.kernel or "").startswith("Core ML")]
    assert len(inside) > 1.5 * len(BATCHES[version])
