"""A taped call must replay to what eager code gives, whatever it writes to."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Composed, export, line_of

from numgap.frontend.eager.control_flow import find_flows
from numgap.frontend.eager.traced_calls import traced_calls
from numgap.frontend.export.inplace_ops import writes_are_local
from numgap.ir.graph import Role
from numgap.ir.inputs import Inputs

# Each takes two square tensors, and gives one.
STEPS = [
    lambda a, b: a.t(),
    lambda a, b: a[:].t_(),
    lambda a, b: a.float(),
    lambda a, b: a.contiguous(),
    lambda a, b: a.reshape(-1).view(3, 3),
    lambda a, b: a + b,
    lambda a, b: a.mul_(0.5),
    lambda a, b: a.add_(b.clone()),
    lambda a, b: a.copy_(b.flip(0)),
    lambda a, b: (a[1].neg_(), a)[1],
    lambda a, b: (a.diagonal().fill_(2), b)[1],
    lambda a, b: (a.__setitem__((slice(1, None), 0), b[0, :2] * 3), a)[1],
    lambda a, b: (a.unbind(1)[2].sub_(1), a)[1],
    lambda a, b: torch.sub(b.clone(), 1, out=a),
    lambda a, b: (torch._foreach_mul_([a[0], a[2]], 3), a)[1],
    lambda a, b: a.masked_fill_(b > 0, 7),
]
PROGRAMS = st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0), st.integers(0)), max_size=8)


def routes_of(model, samples):
    inputs = [Inputs((sample,), {}) for sample in samples]
    return find_flows(list(traced_calls(model, inputs, keeps_results=False)))


@given(PROGRAMS)
def test_any_writes_through_views_replay_on_other_inputs(program):
    def forward(model, x):
        held = [x, model.state[:], x.exp()]
        for step, first, second in program:
            held.append(step(held[first % len(held)], held[second % len(held)]))
        return held

    def fresh():
        model = Composed(forward)
        model.register_buffer("state", torch.arange(9.0).view(3, 3))
        return model

    [flow] = routes_of(fresh(), [torch.randn(3, 3) for _ in range(2)])
    samples, model = [torch.randn(3, 3) for _ in range(3)], fresh()
    for sample, values in zip(samples, flow.graph.run([[s] for s in samples]), strict=True):
        torch.testing.assert_close(flow.graph.outputs(values), model(sample.clone()))


@pytest.mark.parametrize(
    ("function", "is_local"),
    [
        (lambda _, x: (x + 1).relu_().add_(x), True),
        (lambda _, x: x.relu_() + 1, False),
        (lambda _, x: torch.dropout(x, 0.5, False).relu_() + 1, False),
        (lambda _, x: (y := x + 1, y[0].neg_(), y)[2], False),
        (lambda _, x: (y := x + 1, view := y.t(), y.neg_(), view + 1)[3], False),
    ],
)
def test_an_export_skips_functionalization_only_where_nothing_else_sees_a_write(function, is_local):
    x = torch.randn(3, 3)
    program = export(Composed(function), x).float_program
    assert writes_are_local(program.module.graph) == is_local
    [values] = program.graph.run([[x]])
    torch.testing.assert_close(program.graph.outputs(values), [function(None, x.clone())])


def test_operators_come_whole_with_their_module_and_line():
    def forward(model, x):
        hidden = model.inner(x)
        return hidden.relu_()

    [flow] = routes_of(Composed(forward, inner=torch.nn.Linear(2, 2)), [torch.ones(2)])
    places = [op.operator for op in flow.graph.with_role(Role.CALL)]
    assert [(place.op, place.module, place.source.line) for place in places] == [
        ("aten.linear", "inner", line_of(forward, "inner")),
        ("aten.relu", "", line_of(forward, "relu_")),
    ]


def test_sizes_that_differ_between_samples_become_inputs():
    samples = [torch.randn(rows, 4) for rows in (2, 5)]
    [flow] = routes_of(Composed(lambda _, x: x.view(len(x), 2, 2).sum(0) / len(x)), samples)
    for sample, values in zip(samples, flow.graph.run(flow.inputs), strict=True):
        torch.testing.assert_close(flow.graph.outputs(values), [sample.mean(0).view(2, 2)])
