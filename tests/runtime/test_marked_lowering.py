"""Lowerings follow a recipe's `undelegate` and `keep_fp32`."""

from importlib.metadata import version

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import to_edge, to_edge_transform_and_lower
from executorch.exir.backend.backend_api import to_backend
from support import Composed
from torch import nn
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner

from numgap.errors import TargetError
from numgap.frontend.export.recipe_marks import mark
from numgap.ir.inputs import Inputs
from numgap.loading.model_spec import ModelSpec
from numgap.pipeline.options import Options
from numgap.pipeline.run import examine
from numgap.results.recipe import Address, Change, Recipe
from numgap.targets.registry import find_target


def change(action, module, *ops):
    return Change(module, action, tuple(Address(module, op) for op in ops))


def examined(spec, name, changes, folder, quantize=None):
    """The comparison, and the operators outside delegates with their modules."""
    recipe = Recipe(name, tuple(changes), quantize)
    with find_target(name) as target:
        found = examine(spec, target, Options(quantize, recipe=recipe), folder)
        nodes = target.delegated(found.job).nodes
    outside = {node.module for node in nodes if not node.delegated and "quantize" not in node.op}
    return found.result, outside


def spec_of(model, *shape):
    return ModelSpec("model", model.eval(), Inputs((torch.randn(*shape),), {}))


def groups():
    layers = [
        *(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.ReLU()),
        *(nn.Flatten(2), nn.Linear(16, 4), nn.ReLU(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)),
    ]
    return spec_of(nn.Sequential(*layers), 1, 3, 8, 8)


OPENVINO_CRASHES = pytest.mark.skipif(
    version("executorch").startswith("1.4"), reason="its runtime crashes on these partitions"
)
KEPT_OUT = [("0", "conv2d"), ("4", "relu"), ("7", "relu"), ("8", "linear")]


@pytest.mark.parametrize(
    ("target", "quantize", "dragged"),
    [
        ("xnnpack", None, {"1"}),
        ("xnnpack", "int8", {"3", "6"}),
        ("xnnpack", "int8-dynamic", {"1", "6"}),
        pytest.param("openvino", None, set(), marks=OPENVINO_CRASHES),
        ("coreml", None, set()),
    ],
)
def test_marked_nodes_run_outside_the_delegate(target, quantize, dragged, tmp_path):
    changes = [change("undelegate", *place) for place in KEPT_OUT]
    result, outside = examined(groups(), target, changes, tmp_path, quantize)
    marked = {module for module, _ in KEPT_OUT}
    assert marked <= outside <= marked | dragged
    assert result.verdict != "fault" and result.faithful and result.snr_db > 35


def test_a_wrong_kernel_is_avoided(tmp_path):
    spec = spec_of(nn.Sequential(nn.Linear(8, 8), nn.GELU("tanh"), nn.Linear(8, 8)), 4, 8)
    result, outside = examined(spec, "xnnpack", [change("undelegate", "1", "gelu")], tmp_path)
    assert (result.verdict, outside) == ("match", {"1"})


def marked_program(changes):
    model = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid(), nn.Linear(4, 4)).eval()
    exported = torch.export.export(model, (torch.randn(2, 4),))
    mark(exported.graph_module, changes)
    return exported


def calls(edge):
    nodes = edge.exported_program().graph.nodes
    return [node.target.__name__ for node in nodes if node.op == "call_function"]


def test_a_script_follows_the_marks_only_inside_the_context():
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    changes, partitioner = [change("undelegate", "1", "sigmoid")], XnnpackPartitioner()
    before = dict(vars(CapabilityBasedPartitioner)), dict(vars(partitioner))
    with find_target("xnnpack").lowering(changes):
        inside = to_edge_transform_and_lower(marked_program(changes), partitioner=[partitioner])
        in_two_steps = to_edge(marked_program(changes)).to_backend(partitioner)
    assert before == (dict(vars(CapabilityBasedPartitioner)), dict(vars(partitioner)))
    after = to_edge_transform_and_lower(marked_program(changes), partitioner=[partitioner])
    assert "aten.sigmoid.default" in set(calls(inside)) & set(calls(in_two_steps))
    assert "aten.sigmoid.default" not in calls(after)


def test_a_marked_node_that_is_delegated_all_the_same_is_an_error():
    import executorch.backends.xnnpack.xnnpack_preprocess  # noqa: F401

    changes = [change("undelegate", "1", "sigmoid")]
    whole = to_edge(marked_program(changes)).exported_program()
    with (
        find_target("xnnpack").lowering(changes),
        pytest.raises(TargetError, match="XnnpackBackend was given sigmoid in 1"),
    ):
        to_backend("XnnpackBackend", whole, [])


def test_core_ml_keeps_a_span_in_float32(tmp_path):
    def forward(self, x):
        power = (self.first(x) * 1000).pow(2).transpose(0, 1).mean(0)
        return self.last(x * torch.rsqrt(power + 1e-6)[:, None])

    model = Composed(forward, first=nn.Linear(8, 8), last=nn.Linear(8, 8, bias=False))
    span = change("keep_fp32", "", "pow", "mean", "add", "rsqrt")
    result, outside = examined(spec_of(model, 4, 8), "coreml", [span], tmp_path)
    assert not outside and result.passes(min_snr=45)
    formats = {site.ops[-1]: site.range and site.range.format for site in result.sites}
    assert formats["aten.pow"] is formats["aten.mean"] is formats["aten.rsqrt"] is None
    assert formats["aten.linear"] == "float16"


def test_core_ml_keeps_a_layer_that_it_fuses_with_the_next_in_float32(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
    model[1].running_var.fill_(3.0)
    changes = [change("keep_fp32", "0", "conv2d")]
    result, _ = examined(spec_of(model, 1, 3, 8, 8), "coreml", changes, tmp_path)
    assert result.verdict == "match"


def test_core_ml_returns_a_spans_result_in_float32_on_a_recent_ios(tmp_path):
    from coreml_support import lowering

    model = Composed(lambda self, x: ((x * 1e6).flatten(), x.tanh()))
    spec = ModelSpec("model", model, Inputs((torch.randn(4, 8),), {}), lower=lowering("iOS18"))
    result, _ = examined(spec, "coreml", [change("keep_fp32", "", "mul")], tmp_path)
    assert result.outputs[0].snr_db > 120 > result.outputs[1].snr_db


def test_core_ml_refuses_to_keep_what_was_exported_in_float16():
    from coreml_support import lowering

    model = Composed(lambda self, x: F.softplus(x))
    exported = torch.export.export(model, (torch.randn(2, 4).half(),))
    changes = [change("keep_fp32", "", "softplus")]
    mark(exported.graph_module, changes)
    with find_target("coreml").lowering(changes), pytest.raises(TargetError, match="gives float16"):
        lowering("iOS17")(exported)
