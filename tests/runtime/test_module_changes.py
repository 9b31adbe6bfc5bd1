"""Recipes for the targets that run the module itself."""

import copy
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
from support import CASES, Composed
from torch import nn

from numgap.errors import InputError
from numgap.ir.graph import Role
from numgap.ir.inputs import Inputs
from numgap.loading.model_file import open_model
from numgap.loading.model_spec import ModelSpec
from numgap.passes.keep_fp32.module_changes import ModuleChanges
from numgap.pipeline.options import Options
from numgap.pipeline.run import examine
from numgap.results.recipe import Address, Change, Recipe
from numgap.targets.base import Settings
from numgap.targets.registry import find_target


def span(module, *ops):
    addresses = (Address(module, *((op,) if isinstance(op, str) else op)) for op in ops)
    return Change(module, "keep_fp32", tuple(addresses))


def examined(spec, target, *changes, autocast=False):
    options = Options(
        recipe=Recipe(target, changes, autocast=autocast), settings=Settings(autocast=autocast)
    )
    return examine(spec, find_target(target), options)


def changed(model, x, *changes):
    return ModuleChanges(changes, [Inputs((x,), {})])(model)


def assert_near(actual, expected, dtype=torch.float16):
    assert actual.dtype is dtype
    torch.testing.assert_close(actual.float(), expected, rtol=5e-3, atol=5e-3)


class Scale(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = nn.Parameter(torch.full((8,), factor))

    def forward(self, x):
        return x * self.factor


def there_and_back():
    """Neither the first factor nor its products fit float16."""
    return nn.Sequential(Scale(1e6), Scale(1e-6), nn.Tanh()), [span("0", "mul"), span("1", "mul")]


def test_a_span_repairs_an_overflow_and_is_reported_in_float32():
    norm = span("blocks.1.norm", "pow", "mean", "add", "rsqrt")
    with open_model(CASES / "fp16_rmsnorm_square.py") as spec:
        before, after = examined(spec, "fp16"), examined(spec, "fp16", norm)
    assert not before.result.passes() and after.result.passes(min_snr=50)
    assert after.result.faithful and not after.result.notes and not after.result.unmatched
    kernels = [site.kernel for site in after.result.sites if site.module == "blocks.1.norm"]
    assert {f"{op.op} in float32" for op in norm.ops} <= set(kernels)
    assert kernels[-1] == "mul in float16"


def test_a_span_that_ends_too_early_overflows_where_its_result_is_read():
    with open_model(CASES / "fp16_rmsnorm_square.py") as spec:
        result = examined(spec, "fp16", span("blocks.1.norm", "pow")).result
    first = result.findings[0]
    assert (result.verdict, first.cause, first.ops) == ("precision", "overflow", ["aten.mean"])


def test_each_operator_has_the_address_of_the_call_that_ran_it():
    def forward(self, x):
        y = 1 - self.layer(x) ** 2
        y += x.add(1)
        y[:, 0] = 0
        return y.T.max(0).values

    model = Composed(forward, layer=nn.Linear(8, 8))
    job = examined(ModelSpec("model", model, Inputs((torch.randn(2, 8),), {})), "fp16").job
    addresses = [op.address for op in job.traced.flows[0].graph.with_role(Role.CALL)]
    assert list(dict.fromkeys((a.module, a.label) for a in addresses)) == [
        ("layer", "linear"),
        *(("", label) for label in ("pow", "sub", "add 1/2", "add 2/2", "setitem", "T", "max")),
    ]


def test_weights_and_values_between_modules_stay_wide_through_copies_and_casts():
    (model, changes), x = there_and_back(), torch.randn(4, 8)
    repaired = changed(model, x, *changes)
    assert type(repaired) is type(model) and list(repaired.state_dict()) == list(model.state_dict())
    assert repaired(x).equal(model(x))
    assert_near(copy.deepcopy(repaired).half()(x.half()), model(x))
    assert_near(pickle.loads(pickle.dumps(repaired)).half().to("cpu")(x.half()), model(x))
    assert repaired.bfloat16()(x.bfloat16()).dtype is torch.bfloat16
    assert model[0].factor.dtype is torch.float32 and "forward" not in vars(model[0])
    spec = ModelSpec("model", model, Inputs((x,), {}))
    whole, plain = examined(spec, "fp16", *changes), examined(spec, "fp16")
    assert whole.result.passes(min_snr=60) and not whole.result.notes
    assert find_target("fp16").size(whole.job) == 3 * find_target("fp16").size(plain.job)


def test_a_changed_half_model_exports_and_compiles():
    (model, changes), x = there_and_back(), torch.randn(4, 8)
    half = changed(model, x, *changes).half()
    assert_near(torch.export.export(half, (x.half(),)).module()(x.half()), model(x))
    assert_near(torch.compile(half, backend="eager")(x.half()), model(x))


def test_gradients_reach_the_narrow_weights_and_new_weights_are_used():
    model, x = nn.Sequential(Scale(1.0001), Scale(3.0)), torch.randn(4, 8)
    half = changed(model, x, span("0", "mul"), span("1", "mul")).half()
    half(x.half()).sum().backward()
    assert_near(half[0].factor.grad, 3 * x.half().float().sum(0))
    half.load_state_dict({"0.factor": torch.full((8,), 2.0)}, strict=False)
    assert_near(half(x.half()), 6 * x)


def masked(self, x):
    scores = x * 1e5
    scores = scores.view(2, 2, 8).transpose(0, 1)
    scores += self.mask[:2]
    scores = scores.masked_fill(self.mask[:2] > 0, -1e9).to(x.dtype)
    return F.softmax(scores / 1e5, -1)


def test_views_writes_casts_and_masks_keep_their_wide_values():
    model, x = Composed(masked), torch.randn(4, 8)
    model.register_buffer("mask", torch.tensor([0, -1e5, 1, 0, 0, 0, 0, 0]).repeat(3, 1))
    change = span("", "mul", "add", "masked_fill", "to", "div")
    assert_near(changed(model, x, change).half()(x.half()), model(x))
    result = examined(ModelSpec("model", model, Inputs((x,), {})), "fp16", change).result
    assert result.passes(min_snr=55) and result.faithful and not result.notes


def test_a_write_outside_the_span_is_not_lost():
    def forward(self, x):
        y = x * 2
        y[0].zero_()
        return y + 1

    model, x = Composed(forward), torch.randn(4, 8)
    assert_near(changed(model, x, span("", "mul", "add")).half()(x.half()), model(x))


def test_autocast_is_off_in_the_span():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)), torch.randn(4, 8) * 1e5
    spec = ModelSpec("model", model, Inputs((x,), {}))
    assert not examined(spec, "fp16", autocast=True).result.passes()
    result = examined(spec, "fp16", span("0", "linear"), autocast=True).result
    assert result.passes(min_snr=50) and result.faithful


def test_an_exception_or_another_thread_leaves_the_span_intact():
    (model, changes), x = there_and_back(), torch.randn(4, 8)
    half, outputs = changed(model, x, *changes).half(), []
    with pytest.raises(RuntimeError, match="size"):
        half(torch.randn(3).half())
    assert not torch.overrides.has_torch_function((x,))
    threads = [threading.Thread(target=lambda: outputs.append(half(x.half()))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_near(torch.stack(outputs), model(x).expand(4, 4, 8))


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (span("7", "mul"), "the module 7, which this model does not have"),
        (span("0", ("mul", 1, 2)), "expects 2 of mul in the module 0, which has 1"),
        (Change("7", "run_eagerly"), "the module 7"),
        (Change("0", "undelegate", (Address("0", "mul"),)), "exported model"),
    ],
)
def test_changes_that_do_not_fit_are_refused(change, problem):
    with pytest.raises(InputError, match=problem):
        changed(there_and_back()[0], torch.randn(4, 8), change)


def test_a_module_that_runs_eagerly_escapes_inductors_fault():
    with open_model(CASES / "inductor_float_floor_divide.py") as spec:
        found = examined(spec, "inductor", Change("blocks.1.bins", "run_eagerly"))
    assert found.result.verdict == "match"


def test_the_roots_children_are_still_compiled():
    graphs = []

    def backend(graph, example):
        graphs.append(graph.code)
        return graph

    class Root(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = Scale(2.0)

        def forward(self, x):
            return self.scale(x.sin())

    model, x = Root(), torch.randn(4, 8)
    compiled = torch.compile(changed(model, x, Change("", "run_eagerly")), backend=backend)
    assert compiled(x).equal(model(x))
    [code] = graphs
    assert "mul" in code and "sin" not in code
