"""A rewritten operator computes what it did before."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import Composed

from numgap.frontend.export.recipe_marks import address_of
from numgap.ir.inputs import Inputs
from numgap.numerics.qparams import percentile_range
from numgap.passes.decompositions import can_decompose
from numgap.passes.rewrites import with_recipe
from numgap.results.recipe import Address, Change, Recipe

INDEX = torch.tensor([[0, 0, 2, 2]] * 4)


def rewritten(function, action, op, x):
    exported = torch.export.export(Composed(lambda model, x: function(x)), (x.clone(),))
    recipe = Recipe("xnnpack", (Change("", action, (Address("", op),)),))
    return with_recipe(exported, recipe, Inputs((x,), {}), None)


@pytest.mark.parametrize(
    ("op", "function"),
    [
        ("addmm", lambda x: torch.addmm(x[0], x, x, beta=0.5, alpha=2)),
        ("baddbmm", lambda x: torch.baddbmm(x[None], x[None], x[None], alpha=3)),
        ("batch_norm", lambda x: F.batch_norm(x, torch.ones(4), torch.full((4,), 2.0), x[0], x[1])),
        ("flip", lambda x: x.flip(0, -1)),
        ("gelu", lambda x: F.gelu(x, approximate="tanh")),
        ("layer_norm", lambda x: F.layer_norm(x, (4,), x[0], eps=0.1)),
        ("log_sigmoid", lambda x: F.logsigmoid(60 * x)),
        ("log_softmax", lambda x: F.log_softmax(60 * x, 0)),
        ("scatter_reduce", lambda x: x.scatter_reduce(1, INDEX, 2 * x, "mean")),
        ("scatter_reduce", lambda x: x.scatter_reduce(1, INDEX, 2 * x, "mean", include_self=False)),
        ("scatter_reduce", lambda x: x.scatter_reduce(1, INDEX, 2 * x, "sum", include_self=False)),
        ("softmax", lambda x: F.softmax(60 * x, 1)),
        ("softplus", lambda x: F.softplus(x, 2, 1)),
    ],
)
def test_a_decomposed_operator_is_gone_and_its_result_stays(op, function):
    x = torch.randn(4, 4)
    exported = rewritten(function, "decompose", op, x)
    torch.testing.assert_close(exported.module()(x), function(x))
    parts = [node for node in exported.graph.nodes if address_of(node) == Address("", op)]
    assert len(parts) > 1 and not any(f"aten.{op}." in str(node.target) for node in parts)


def test_a_barrier_before_a_write_still_reaches_the_tensors_other_views():
    def function(x):
        y = x * 2
        y[1:].relu_()
        return y

    x = torch.randn(4, 4)
    exported = rewritten(function, "break_fusion", "relu", x)
    assert exported.module()(x).equal(function(x)) and "neg" in str(exported.graph)


def test_an_operator_without_another_form_is_not_offered():
    x, aten = torch.randn(4), torch.ops.aten
    assert not can_decompose(aten.sin.default, (x,), {})
    assert not can_decompose(aten.add.Tensor, (x, x), {})
    assert can_decompose(aten.add.Tensor, (x, 1e-9), {})


@given(st.lists(st.floats(width=32), max_size=300), st.floats(50, 100))
def test_a_percentile_range_holds_zero_and_all_but_the_tails(values, percentile):
    tensor = torch.tensor(values)
    low, high = percentile_range(tensor, percentile)
    finite = tensor[tensor.isfinite()]
    allowed = finite.numel() * (100 - percentile) / 100
    assert low <= 0 <= high and {low, high} <= {0.0, *finite.tolist()}
    assert (finite < low).sum() <= allowed and (finite > high).sum() <= allowed
    assert high == 0 or (finite >= high).sum() > allowed
