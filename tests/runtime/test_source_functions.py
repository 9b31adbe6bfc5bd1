"""The public provenance functions, at every stage."""

import functools
import operator

import pytest
import torch
import torch.nn.functional as F
from recordings import Block, Net, image, net, quantized
from support import line_of
from torch import nn
from torch._higher_order_ops.map import map as mapped

import numgap
from numgap.frontend.export.inlined_graph import OpenedGraph
from numgap.frontend.export.node_provenance import op_name

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Calls(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.act = nn.Linear(4, 4), nn.GELU()

    def forward(self, x):
        x = self.act(self.linear(self.linear(x)))
        x = F.softplus(torch.sin(x)).cos() + x
        return torch.cond(x.sum() > 0, lambda x: mapped(torch.tanh, x), torch.exp, (x,))


@functools.cache
def exported(strict):
    return torch.export.export(Calls(), (torch.ones(3, 4),), strict=strict)


def node_of(program, op):
    return next(node for node in OpenedGraph(program.graph).nodes if op_name(node) == op)


@pytest.mark.parametrize("op", ["linear", "gelu", "sin", "softplus", "cos", "tanh", "exp"])
@pytest.mark.parametrize("with_program", [False, True])
def test_a_derived_stack_names_what_strict_export_records(op, with_program):
    program, recorded = exported(False), node_of(exported(True), f"aten.{op}")
    node = node_of(program, f"aten.{op}")
    assert "source_fn_stack" not in node.meta
    derived = numgap.source_fn_stack(node, program if with_program else None)
    assert [source for _, source in derived] == [s for _, s in recorded.meta["source_fn_stack"]]
    assert numgap.source_fn_stack(recorded) == recorded.meta["source_fn_stack"]
    assert len(derived) == {"tanh": 3, "exp": 2}.get(op, 1)


def test_the_older_key_is_accepted():
    graph = torch.fx.Graph()
    node = graph.call_function(torch.ops.aten.addmm.default, (graph.placeholder("x"),))
    node.meta["source_fn"] = ("head", nn.Linear)
    assert numgap.source_fn_stack(node) == [("head", nn.Linear)]
    assert numgap.source_fn_stack(node.args[0]) == []
    assert numgap.provenance(node).function == "Linear"
    assert numgap.source_partitions(graph, [nn.Linear])[nn.Linear][0].nodes == [node]


@pytest.mark.parametrize("strict", [False, True])
def test_each_call_is_a_partition_under_any_spelling(strict):
    sources = [nn.Linear, F.linear, "linear", operator.add, torch.add, torch.tanh, nn.Conv2d]
    found = numgap.source_partitions(exported(strict), sources)
    assert [len(found.get(source, ())) for source in sources] == [2, 2, 2, 1, 1, 1, 0]
    first = found[nn.Linear][0]
    assert [node.name for node in (*first.input_nodes, *first.params)] == [
        "x",
        "p_linear_weight",
        "p_linear_bias",
    ]


@pytest.mark.parametrize("strict", [False, True])
def test_reflected_and_in_place_operators(strict):
    class Arithmetic(nn.Module):
        def forward(self, x):
            x = 3 / ((2 - x) % 3)
            x += 1
            return x

    program = torch.export.export(Arithmetic(), (torch.ones(2),), strict=strict)
    sources = [operator.sub, operator.mod, operator.truediv, operator.iadd]
    assert list(numgap.source_partitions(program, sources)) == sources


def stages():
    yield torch.export.export(Net(), (image(),))
    yield quantized(torch.export.export(Net(), (image(),)), (image(),))
    for kind in ("portable", "xnnpack", "quantized"):
        yield net(kind).program
    yield net("quantized").ours().get_exported_program()


def test_partitions_and_places_hold_at_every_stage():
    for program in stages():
        found = numgap.source_partitions(program, [nn.Linear, Block])
        assert len(found[Block]) == 2
        ends = [partition.output_nodes[-1] for partition in found[nn.Linear]]
        assert [len(partition.output_nodes) for partition in found[nn.Linear]] == [1] * 4
        assert {numgap.source_fn_stack(node)[-1][1] for node in ends} == {nn.Linear}
        places = [numgap.provenance(node) for node in ends]
        assert [(place.module, place.source.line) for place in places[2:]] == [
            ("blocks.1.first", line_of(Block, "self.first(x)")),
            ("blocks.1.second", line_of(Block, "self.second(hidden")),
        ]
    decomposed = numgap.source_partitions(net("portable").program, nn.Linear)[nn.Linear][0]
    assert {"aten.permute_copy", "aten.addmm"} <= set(map(op_name, decomposed.nodes))
