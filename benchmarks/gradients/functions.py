"""Custom autograd Functions. Each has a right backward, and slips that a name switches on."""

import math

import numpy
import torch
from torch import nn
from torch.autograd import Function

GENERAL = ("scaled", "negated", "none", "nan", "one column")


def spoil(gradient, slip, factor):
    """Makes the mistakes that any backward can make."""
    if slip == "nan":
        return gradient * gradient.new_tensor(0).log().exp().reciprocal()
    if slip == "one column":
        return torch.cat([gradient[..., :-1], gradient[..., -1:] * 0], -1)
    factors = {"scaled": factor, "negated": -1}
    return None if slip == "none" else gradient * factors[slip] if slip in factors else gradient


class RmsNorm(Function):
    slips = ("term left out", "mean for sum")

    @staticmethod
    def forward(ctx, x, weight, slip, factor):
        scale = (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        ctx.save_for_backward(x * scale, scale, weight)
        ctx.slip = slip, factor
        return x * scale * weight

    @staticmethod
    def backward(ctx, grad):
        y, scale, weight = ctx.saved_tensors
        inner = grad * weight
        term = 0 if ctx.slip[0] == "term left out" else y * (inner * y).mean(-1, keepdim=True)
        rows = (grad * y).flatten(0, -2)
        of_weight = rows.mean(0) if ctx.slip[0] == "mean for sum" else rows.sum(0)
        return spoil(scale * (inner - term), *ctx.slip), of_weight, None, None


class LayerNorm(Function):
    slips = ("n - 1", "mean left out")

    @staticmethod
    def forward(x, weight, slip, factor):
        scale = (x.var(-1, keepdim=True, correction=0) + 1e-5).rsqrt()
        y = (x - x.mean(-1, keepdim=True)) * scale
        return y * weight, y, scale

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(inputs[1], *output[1:])
        ctx.slip = inputs[2:]

    @staticmethod
    def backward(ctx, grad, *_):
        weight, y, scale = ctx.saved_tensors
        inner, count = grad * weight, y.shape[-1] - (ctx.slip[0] == "n - 1")
        mean = inner.mean(-1, keepdim=True) * (ctx.slip[0] != "mean left out")
        of_x = scale * (inner - mean - y * (inner * y).sum(-1, keepdim=True) / count)
        return of_x, spoil((grad * y).flatten(0, -2).sum(0), *ctx.slip), None, None


class Gelu(Function):
    slips = ("constant", "saved the output")

    @staticmethod
    def forward(ctx, x, weight, slip, factor):
        y = 0.5 * x * (1 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x)))
        ctx.save_for_backward(y if slip == "saved the output" else x)
        ctx.slip = slip, factor
        return y

    @staticmethod
    def backward(ctx, grad):
        [x] = ctx.saved_tensors
        tanh = torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x))
        cubic = 0.0356774 if ctx.slip[0] == "constant" else 0.1070322243
        slope = 0.5 * x * (1 - tanh * tanh) * (0.79788456 + cubic * x * x) + 0.5 * (1 + tanh)
        return spoil(slope * grad, *ctx.slip), None, None, None


class Gate(Function):
    slips = ("swapped", "sigmoid for its slope")

    @staticmethod
    def forward(ctx, gate, value, slip, factor):
        ctx.save_for_backward(gate, value)
        ctx.slip = slip, factor
        return nn.functional.silu(gate) * value

    @staticmethod
    def backward(ctx, grad):
        gate, value = ctx.saved_tensors
        sigmoid = gate.sigmoid()
        slope = sigmoid * (1 + gate * (1 - sigmoid) * (ctx.slip[0] != "sigmoid for its slope"))
        pair = grad * value * slope, spoil(grad * gate * sigmoid, *ctx.slip)
        return *(pair[::-1] if ctx.slip[0] == "swapped" else pair), None, None


class Product(Function):
    slips = ("transposed", "last row only")

    @staticmethod
    def forward(ctx, x, weight, slip, factor):
        ctx.save_for_backward(x, weight)
        ctx.slip = slip, factor
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = (each.to(grad.dtype) for each in ctx.saved_tensors)
        kept = slice(-1, None) if ctx.slip[0] == "last row only" else slice(None)
        of_weight = grad[kept].flatten(0, -2).T @ x[kept].flatten(0, -2)
        of_x = grad @ (weight.T if ctx.slip[0] == "transposed" else weight)
        return of_x, spoil(of_weight, *ctx.slip), None, None


class Softmax(Function):
    slips = ("other axis", "diagonal only")

    @staticmethod
    def forward(ctx, x, weight, slip, factor):
        ctx.save_for_backward(y := x.softmax(-1))
        ctx.slip = slip, factor
        return y

    @staticmethod
    def backward(ctx, grad):
        [y] = ctx.saved_tensors
        total = (grad * y).sum(-2 if ctx.slip[0] == "other axis" else -1, keepdim=True)
        total = grad * y if ctx.slip[0] == "diagonal only" else total
        return spoil(y * (grad - total), *ctx.slip), None, None, None


class Clamp(Function):
    """Its input has exact zeros, which lie on its kink."""

    slips = ("upper bound forgotten",)

    @staticmethod
    def forward(ctx, x, weight, slip, factor):
        ctx.save_for_backward(x)
        ctx.slip = slip, factor
        return x.clamp(0, 0.5)

    @staticmethod
    def backward(ctx, grad):
        [x] = ctx.saved_tensors
        passes = (x > 0) & (x < (math.inf if ctx.slip[0] == "upper bound forgotten" else 0.5))
        return spoil(grad * passes, *ctx.slip), None, None, None


class Rotation(Function):
    slips = ("not inverted", "second output dropped")

    @staticmethod
    def forward(ctx, first, second, slip, factor):
        ctx.slip = slip, factor
        return 0.8 * first - 0.6 * second, 0.6 * first + 0.8 * second

    @staticmethod
    def backward(ctx, first, second):
        sine = -0.6 if ctx.slip[0] == "not inverted" else 0.6
        second = second * (ctx.slip[0] != "second output dropped")
        return (
            spoil(0.8 * first + sine * second, *ctx.slip),
            0.8 * second - sine * first,
            None,
            None,
        )


class NumpySoftplus(Function):
    """It runs outside PyTorch, and in float32 alone."""

    slips = ("slope of the output",)

    @staticmethod
    def forward(ctx, x, weight, slip, factor):
        array = x.detach().float().numpy()
        ctx.result = numpy.logaddexp(numpy.float32(0), array)
        ctx.array, ctx.slip = array.copy(), (slip, factor)
        return torch.from_numpy(ctx.result.copy()).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        array = ctx.result if ctx.slip[0] == "slope of the output" else ctx.array
        of_x = torch.from_numpy(grad.float().numpy() / (1 + numpy.exp(-array))).to(grad.dtype)
        return spoil(of_x, *ctx.slip), None, None, None


@torch.library.custom_op("gradients::squash", mutates_args=())
def squash(x: torch.Tensor, weight: torch.Tensor, slip: str, factor: float) -> torch.Tensor:
    return torch.tanh(x * weight)


def save_squash(ctx, inputs, output):
    ctx.save_for_backward(*inputs[:2], output)
    ctx.slip = inputs[2:]


def squash_backward(ctx, grad):
    x, weight, y = ctx.saved_tensors
    inner = grad * (1 - (y if ctx.slip[0] == "square left out" else y * y))
    return spoil(inner * weight, *ctx.slip), (inner * x).flatten(0, -2).sum(0), None, None


squash.register_autograd(squash_backward, setup_context=save_squash)

KINDS = {
    kind.__name__: kind
    for kind in (RmsNorm, LayerNorm, Gelu, Gate, Product, Softmax, Clamp, Rotation, NumpySoftplus)
}
SLIPS = {name: kind.slips for name, kind in KINDS.items()} | {"squash": ("square left out",)}


class Custom(nn.Module):
    """A layer that keeps its width, around one of the Functions."""

    def __init__(self, kind, width):
        super().__init__()
        self.kind, self.slip, self.factor = kind, "", 1.0
        shape = (width, width) if kind == "Product" else (width,)
        self.weight = nn.Parameter(torch.randn(shape) / (width**0.5 if kind == "Product" else 4))

    def forward(self, x):
        function = squash if self.kind == "squash" else KINDS[self.kind].apply
        weight = self.weight if self.kind == "Product" else self.weight + 1
        if self.kind in ("Gate", "Rotation"):
            result = function(x, x.roll(1, -1) * weight, self.slip, self.factor)
            return result if self.kind == "Gate" else result[0] + result[1].tanh()
        x = x.relu() if self.kind == "Clamp" else x
        if self.kind in ("Gelu", "Softmax", "Clamp", "NumpySoftplus"):
            return function(x, None, self.slip, self.factor) * weight
        result = function(x, weight, self.slip, self.factor)
        return result[0] if self.kind == "LayerNorm" else result
