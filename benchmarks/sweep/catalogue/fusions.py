"""Operators side by side that a runtime may fuse, and patterns that nearly match a fusion."""

import torch
import torch.nn.functional as F
from entries import Entry, normal, weight
from torch import Tensor, nn

# Sizes are equal wherever they can be, so that a wrong axis is no error but a wrong result.
ROWS, SEQUENCE, IMAGE = normal(8, 8), normal(2, 8, 8), normal(1, 8, 8, 8)


def conv(size: int = 3, **options: int) -> nn.Module:
    return nn.Conv2d(8, 8, size, **{"padding": size // 2} | options)


def linear() -> nn.Module:
    return nn.Linear(8, 8)


class _Residual(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x + x.flip(-1)


class _ByLastAxis(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.scale, self.shift = weight(8), weight(8)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale + self.shift


class _AlsoUnchanged(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.relu() - x / 2


_PRODUCERS = {
    "conv": (conv(), IMAGE, nn.BatchNorm2d(8)),
    "conv1d": (nn.Conv1d(8, 8, 3, padding=1), SEQUENCE, nn.BatchNorm1d(8)),
    "deconv": (nn.ConvTranspose2d(8, 8, 3, padding=1, groups=2), IMAGE, nn.BatchNorm2d(8)),
    "linear": (linear(), SEQUENCE, nn.BatchNorm1d(8)),
    "add": (_Residual(), IMAGE, nn.BatchNorm2d(8)),
}


def _followers(norm: nn.Module) -> dict[str, list[nn.Module]]:
    return {
        "relu6": [nn.ReLU6()],
        "relu_hardtanh": [nn.ReLU(), nn.Hardtanh(-1, 0.5)],
        "norm_relu": [norm, nn.ReLU()],
        "scale_shift": [_ByLastAxis()],
        "two_readers": [_AlsoUnchanged()],
    }


FOLLOWERS = [
    Entry(f"{first}_then_{then}", nn.Sequential(producer, *layers), given)
    for first, (producer, given, norm) in _PRODUCERS.items()
    for then, layers in _followers(norm).items()
]


def _normalised(x: Tensor, power: int = 2, dim: int = -1) -> Tensor:
    centred = x - x.mean(dim, keepdim=True)
    return centred / (centred.pow(power).mean(dim, keepdim=True) + 1e-5).sqrt()


def _by_rms(x: Tensor, power: int = 2, dim: int = -1) -> Tensor:
    return x / (x.pow(power).mean(dim, keepdim=True) + 1e-5).sqrt()


def _gelu(x: Tensor, cubic: float) -> Tensor:
    return 0.5 * x * (1 + (0.7978845608028654 * (x + cubic * x**3)).tanh())


def _rotated(x: Tensor, angle: Tensor) -> Tensor:
    return x * angle.cos() + torch.cat([-x[..., 4:], x[..., :4]], -1) * angle.sin()


_AFFINE = (weight(8), weight(8), SEQUENCE)
PATTERNS = [
    Entry("add_layer_norm", lambda norm, x, y: norm(x + y), nn.LayerNorm(8), SEQUENCE, SEQUENCE),
    Entry("clamps_apart", lambda x: x.clamp(-2, -1).clamp(0.5, 1) + x, ROWS),
    Entry("conv_cat_conv", lambda a, x: torch.cat([a(x), x], 2), conv(1), IMAGE),
    Entry("conv_flatten_linear", nn.Sequential(conv(), nn.Flatten(2), nn.Linear(64, 4)), IMAGE),
    Entry("conv_hardswish", nn.Sequential(conv(groups=8), nn.Hardswish()), IMAGE),
    Entry("conv_mean_last", lambda a, x: a(x).mean(-1, keepdim=True), conv(), IMAGE),
    Entry("conv_pad", nn.Sequential(conv(), nn.ZeroPad2d((1, 0, 0, 2))), IMAGE),
    Entry("conv_permute_linear", lambda a, b, x: b(a(x).movedim(1, 3)), conv(), linear(), IMAGE),
    Entry("conv_prelu", nn.Sequential(conv(), nn.PReLU(8)), IMAGE),
    Entry("conv_residual_relu", lambda a, x: (a(x) + x).relu(), conv(), IMAGE),
    Entry("conv_slice", lambda a, x: a(x)[:, 2:6, 1:], conv(), IMAGE),
    Entry("conv_softmax", nn.Sequential(conv(), nn.Softmax(-1)), IMAGE),
    Entry("excitation", lambda a, x: x * a(x.mean((2, 3), True)).sigmoid(), conv(1), IMAGE),
    Entry("gelu_by_erf", lambda x: x * 0.5 * (1 + (x / 2**0.5).erf()), ROWS),
    Entry("gelu_by_tanh", lambda x: _gelu(x, 0.044715), ROWS),
    Entry("gelu_nearly", lambda x: _gelu(x, 0.05), ROWS),
    Entry("hardswish_nearly", lambda x: x * F.relu6(x + 2) / 6, ROWS),
    Entry("layer_norm_by_hand", lambda w, b, x: _normalised(x) * w + b, *_AFFINE),
    Entry("layer_norm_fourth_power", lambda w, b, x: _normalised(x, power=4) * w + b, *_AFFINE),
    Entry("layer_norm_other_axis", lambda w, b, x: _normalised(x, dim=1) * w + b, *_AFFINE),
    Entry("leaky_by_maximum", lambda x: x.maximum(x * 1.5), ROWS),
    Entry("linear_gelu", nn.Sequential(linear(), nn.GELU()), SEQUENCE),
    Entry("linear_norm_rank2", nn.Sequential(linear(), nn.BatchNorm1d(8)), ROWS),
    Entry("log_of_softmax", lambda x: (x.softmax(-1) + 1e-6).log(), ROWS),
    Entry("matmul_scaled", lambda x, y: (x * 0.3) @ y.mT / 7, SEQUENCE, SEQUENCE),
    Entry("norm_conv", nn.Sequential(nn.BatchNorm2d(8), conv()), IMAGE),
    Entry(
        "pad_avg_pool", nn.Sequential(nn.ZeroPad2d(1), nn.AvgPool2d(3, 2, 1, False, False)), IMAGE
    ),
    Entry("pad_conv", nn.Sequential(nn.ZeroPad2d((0, 1, 2, 0)), conv(stride=2)), IMAGE),
    Entry("pad_max_pool", nn.Sequential(nn.ZeroPad2d(1), nn.MaxPool2d(2)), IMAGE),
    Entry("pad_ones_conv", nn.Sequential(nn.ConstantPad2d(1, 1.0), conv(padding=0)), IMAGE),
    Entry("pool_relu", nn.Sequential(nn.MaxPool2d(2), nn.ReLU()), IMAGE),
    Entry("rms_norm_by_hand", lambda w, x: _by_rms(x) * w, weight(8), SEQUENCE),
    Entry("rms_norm_fourth_power", lambda w, x: _by_rms(x, power=4) * w, weight(8), SEQUENCE),
    Entry("rms_norm_other_axis", lambda w, x: _by_rms(x, dim=1) * w, weight(8), SEQUENCE),
    Entry("rotary", _rotated, SEQUENCE, ROWS),
    Entry("swish_scaled", lambda x: x * (1.702 * x).sigmoid(), ROWS),
    Entry("transposes_around", lambda x: x.permute(0, 2, 3, 1).softmax(1).mT, IMAGE),
]

SHARING = [
    Entry("conv_twice", lambda a, x: a(a(x).relu() * 3), conv(), IMAGE),
    Entry(
        "conv_twice_one_norm", lambda a, n, x: n(a(x)) + a(x.mT), conv(), nn.BatchNorm2d(8), IMAGE
    ),
    Entry("linear_on_two_inputs", lambda a, x, y: a(x) + a(y * 5), linear(), ROWS, ROWS),
    Entry("linear_twice", lambda a, x: a(a(x).relu() * 3), linear(), ROWS),
    Entry("linear_twice_no_bias", lambda a, x: a(a(x) * 3), nn.Linear(8, 8, bias=False), ROWS),
    Entry(
        "norm_after_two_convs",
        lambda a, b, n, x: n(a(x)) - n(b(x)),
        *(conv(), conv(1), nn.BatchNorm2d(8), IMAGE),
    ),
    Entry("one_input_two_linears", lambda a, b, x: a(x) * b(x).sigmoid(), linear(), linear(), ROWS),
    Entry("weight_both_ways", lambda w, x: F.linear(F.linear(x, w), w.T), weight(8, 8), ROWS),
    Entry(
        "weight_conv_and_transposed",
        lambda w, x: F.conv_transpose2d(F.conv2d(x, w), w),
        *(weight(8, 8, 3, 3), IMAGE),
    ),
]
