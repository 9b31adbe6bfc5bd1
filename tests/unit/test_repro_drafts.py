"""A cut that is written as source text computes what the model's operators did."""

import itertools
import math
import runpy

import pytest
import torch
import torch.nn.functional as F
from support import Composed, export
from torch import nn

from numgap.frontend.eager.control_flow import find_flows
from numgap.frontend.eager.traced_calls import traced_calls
from numgap.ir.inputs import Inputs
from numgap.loading.model_spec import spec_of
from numgap.numerics.metrics import identical
from numgap.reproducer.codegen.module import ModuleWriter
from numgap.reproducer.codegen.source_extraction import ExtractedSource
from numgap.reproducer.codegen.tensors import RANDOM_STYLES, fill, laid_out
from numgap.reproducer.minify.fragment import Cut
from numgap.reproducer.minify.listing import list_eager_graph, list_program
from numgap.reproducer.minify.recording import OpRecording
from numgap.reproducer.tolerance import first_wrong_call, float_tolerances


def exported(model, x, taken=None):
    return list_program(export(model, x).float_program, taken or {})


def traced(model, x):
    [flow] = find_flows(list(traced_calls(model, [Inputs((x,), {})], keeps_results=False)))
    return list_eager_graph(flow.graph, model)


def whole_draft(listing, x):
    recording = OpRecording(listing, [x], [[x]], 0)
    return ModuleWriter(recording, is_exported=True).draft(
        Cut(frozenset(recording.operators), style="own")
    )


def outputs_of(draft):
    with draft.loaded() as module, torch.no_grad():
        model, calls = module.build()
        return [model(*call).clone() for call in calls]


def varied(m, x):
    y = m.norm(m.conv(x)).relu_()
    y = F.interpolate(F.pad(y, (1, 1, 1, 1), "reflect"), scale_factor=2, mode="bilinear")
    left, right = y[:, :, 1:, 2].chunk(2, 1)
    z = (1 - left.mT) @ right.masked_fill(right < 0.1, -math.inf).softmax(-1).nan_to_num()
    z[..., 0] = -1
    z = m.layer_norm(z.flatten(1)[:, :6]) ** 2
    return torch.cat([z.max(1).values, m.table(z.argmax(1)).sum(1)]).to(torch.float64)


@pytest.mark.parametrize("listed", [exported, traced])
def test_a_whole_model_is_written_in_plain_calls_and_gives_the_same_result(listed):
    layers = {"conv": nn.Conv2d(3, 4, 3, padding=1), "norm": nn.BatchNorm2d(4)}
    model = Composed(varied, **layers, layer_norm=nn.LayerNorm(6), table=nn.Embedding(6, 3))
    x = torch.randn(2, 3, 4, 4)
    draft = whole_draft(listed(model, x), x)
    torch.testing.assert_close(outputs_of(draft), [model(x)])
    assert "torch.ops" not in draft.module() and "table" not in draft.module()
    assert max(map(len, draft.module().splitlines())) <= 88


@pytest.mark.parametrize("listed", [exported, traced])
def test_writes_through_views_carry_state_from_call_to_call(listed):
    def shifting():
        def forward(m, x):
            m.rows[1:] = m.rows[:-1].clone()
            m.rows[0] = x
            return m.rows.sum(0)

        model = Composed(forward)
        model.register_buffer("rows", torch.arange(6.0).view(3, 2))
        return model

    x, model = torch.randn(2), shifting()
    outputs = outputs_of(whole_draft(listed(shifting(), x), x))
    torch.testing.assert_close(outputs, [model(x) for _ in range(3)])


@pytest.mark.parametrize(("taken", "function"), [(True, torch.sin), (False, torch.cos)])
def test_a_cond_gives_way_to_one_branch(taken, function):
    model = Composed(
        lambda _, x: torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (x,))
    )
    x = torch.randn(3)
    listing = exported(model, x, {"cond": taken})
    recording = OpRecording(listing, [x], [[x]], 0)
    inside = frozenset(name for name in recording.operators if name.startswith("cond."))
    draft = ModuleWriter(recording, is_exported=True).draft(Cut(inside, style="own"))
    torch.testing.assert_close(outputs_of(draft), [function(x)])


TENSORS = [
    torch.tensor(0.1),
    torch.tensor([math.nan, -math.inf, 1e-9]),
    torch.full((3, 4), 0.1, dtype=torch.float64),
    torch.linspace(0, 300, 40).half().view(2, 20),
    torch.tensor([[3], [17]], dtype=torch.int32).repeat(1, 30),
    torch.tensor([-5, -2]),
    torch.tensor([True, False]),
    torch.zeros(0, 2),
]


@pytest.mark.parametrize("tensor", TENSORS, ids=lambda t: f"{t.dtype}{list(t.shape)}")
def test_fillings_are_of_the_tensors_kind_and_own_up_to_what_they_keep(tensor):
    own = fill(tensor, "own", "key")
    assert identical(eval(own.code, {"torch": torch, "kept": lambda _: own.stored}), tensor)
    assert bool(own.kept) == bool(tensor.numel())
    for style in RANDOM_STYLES:
        filling = fill(tensor, style, "key")
        made = eval(filling.code)
        assert (made.shape, made.dtype, filling.kept) == (tensor.shape, tensor.dtype, 0)
        if tensor.dtype in (torch.int32, torch.int64):
            assert min(tensor.min(), 0) <= made.min() and made.max() <= max(tensor.max(), 0)


def test_strides_are_kept_where_the_target_takes_them():
    turned = torch.randn(3, 4).t()
    code = fill(turned, "normal", "").code
    assert eval(laid_out(code, turned, any_strides=True)).stride() == turned.stride()
    assert eval(laid_out(code, turned, any_strides=False)).is_contiguous()


def test_every_tolerance_passes_another_order_of_summation_and_fails_a_lost_term():
    x = torch.randn(8, 4096)
    model = Composed(lambda _, x: x.sum(1))
    expected = [[model(x)]]
    tolerances = list(float_tolerances(lambda: (model, [(x,)]), expected, None))
    assert len(tolerances) > 1
    for tolerance in tolerances:
        in_turn = torch.from_numpy(x.numpy().cumsum(1)[:, -1])
        assert torch.allclose(in_turn, expected[0][0], tolerance.rtol, tolerance.atol)
        assert first_wrong_call(expected, [[x[:, 1:].sum(1)]], tolerance) == 0


HOOK = """\
import math

OPTIONS = {"level": 1}
OPTIONS["level"] = 2
OPTIONS.update(scale=math.sqrt(9))
STEPS = 1
STEPS += 2
STEPS *= 5
math.sqrt(4)


def lower(exported):
    return exported, OPTIONS, STEPS
"""


def test_a_copied_hook_finds_its_globals_as_its_file_left_them(tmp_path):
    (tmp_path / "hook.py").write_text(HOOK)
    lower, carried = runpy.run_path(str(tmp_path / "hook.py"))["lower"], ExtractedSource()
    carried.add(lower, spec_of(nn.Tanh(), ()))
    text, scope = "\n".join([*carried.imports, *itertools.chain(*carried.parted())]), {}
    exec(text, scope)
    assert scope["lower"](0) == (0, {"level": 2, "scale": 3}, 15) and "sqrt(4)" not in text
