"""The base class of passes refuses one that breaks its contract."""

import typing

import pytest
import torch
from support import Composed

from numgap import InputError
from numgap.ir.inputs import Inputs
from numgap.passes import decompositions
from numgap.passes.base import Contract, Pass
from numgap.passes.rewrites import with_recipe
from numgap.results import recipe
from numgap.results.recipe import Address, Change, Recipe

SAMPLE = Inputs((torch.linspace(-1, 1, 8).reshape(2, 4),), {})


def run(contract, change, **tensors):
    class Custom(Pass):
        def apply(self, module):
            change(module)
            return module

    Custom.contract, Custom.tensors = contract, tensors
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False), torch.nn.Linear(4, 4))
    return Custom()(model, check_on=[SAMPLE])


def scaling(*factors):
    def change(model):
        for layer, factor in zip(model, factors, strict=True):
            layer.weight = torch.nn.Parameter(layer.weight.detach() * factor)

    return change


def test_passes_that_keep_their_contracts_are_applied():
    run(Contract.EXACT, scaling(1, 1))
    run(Contract.EQUIVALENT, scaling(3, 1 / 3), scale=torch.tensor(3.0))
    run(Contract.APPROXIMATE, scaling(3, 1))


@pytest.mark.parametrize(
    ("contract", "change", "scale", "message"),
    [
        (Contract.EXACT, scaling(1.5, 1), None, "declared exact, but it changes the model's out"),
        (Contract.EXACT, scaling(torch.nan, 1), None, "changes the model's outputs"),
        (Contract.EXACT, lambda m: m.append(torch.nn.Flatten(0)), None, "changes the model's out"),
        (Contract.EXACT, lambda m: m.append(torch.nn.Linear(3, 3)), None, "makes the model fail"),
        (Contract.EQUIVALENT, scaling(3, 1), 3.0, "known scales, but it changes the model's out"),
        (Contract.EQUIVALENT, scaling(3, 1 / 3), None, "no scales"),
        (Contract.EQUIVALENT, scaling(3, 1 / 3), 0.0, "no scales"),
        (Contract.APPROXIMATE, lambda m: m[1].weight.detach().mul_(2), None, "weight 1.weight"),
    ],
)
def test_a_pass_that_breaks_its_contract_is_refused(contract, change, scale, message):
    with pytest.raises(InputError, match=message):
        run(contract, change, **{} if scale is None else {"scale": torch.tensor(scale)})


def test_a_wrong_decomposition_is_not_handed_to_a_target(monkeypatch):
    monkeypatch.setitem(decompositions._OWN, torch.ops.aten.flip.default, lambda x, dims: x + 0)
    exported = torch.export.export(Composed(lambda model, x: x.flip(1)), SAMPLE.args)
    changes = (Change("", "decompose", (Address("", "flip"),)),)
    with pytest.raises(InputError, match="Rewrites is declared exact"):
        with_recipe(exported, Recipe("xnnpack", changes), SAMPLE, None)


def test_every_action_acts_somewhere():
    groups = (recipe.REWRITING, recipe.QUANTIZING, recipe.ON_MODULE, recipe.LOWERING)
    assert set(recipe.WIDENING).union(*groups) == set(typing.get_args(recipe.Action))


def test_an_exact_pass_may_change_an_output_that_is_only_rounding():
    def with_mean(model, x):
        y = model.norm(x)
        return y, y.mean(-1)

    model, x = Composed(with_mean, norm=torch.nn.LayerNorm(64)), torch.randn(8, 64)
    change = Change("norm", "decompose", (Address("norm", "layer_norm"),))
    repair = Recipe("portable", (change,))
    program = with_recipe(torch.export.export(model, (x,)), repair, Inputs((x,), {}), None)
    changed, right = program.module()(x), model(x)
    assert changed[0].allclose(right[0], atol=1e-5) and not changed[1].equal(right[1])
