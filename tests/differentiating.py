"""Shared by the tests of gradients."""

import copy

import torch
from support import Composed
from torch import nn

import numgap


def around(function):
    """Two layers with `function(model, x)` between them, and always the same weights."""
    torch.manual_seed(0)
    layers = {"first": nn.Linear(8, 16), "last": nn.Linear(16, 4)}
    gain = nn.Parameter(torch.rand(16) + 0.5)
    return Composed(lambda m, x: m.last(function(m, m.first(x))), gain=gain, **layers).train()


def batch():
    return torch.randn(12, 8, generator=torch.Generator().manual_seed(1))


def compare(function, **options):
    return numgap.compare(around(function), batch(), backward=True, **options)


def custom(forward, backward):
    """Applies a Function whose backward gets the gradient, the input and the output."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            result = forward(x)
            ctx.saved = x.detach(), result.detach()
            return result

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient, *ctx.saved)

    return Custom.apply


def plain_gradients(model, inputs, loss):
    model = copy.deepcopy(model)
    loss(model(inputs)).backward()
    return {name: p.grad.double() for name, p in model.named_parameters() if p.grad is not None}


def assert_figures(result, right, seen):
    """The result's figures are those of two plain runs."""
    listed = {each.name: each for each in result.gradients}
    assert right
    for name in right:
        error = (seen[name] - right[name]).norm() / right[name].norm()
        if error > 1e-5:
            assert abs(listed[name].snr_db + 20 * error.log10()) < 0.05
        else:
            assert listed[name].snr_db > 95
        cosine = torch.cosine_similarity(right[name].flatten(), seen[name].flatten(), 0, 1e-30)
        assert abs(listed[name].cosine - cosine) < 1e-5
