"""The target `coreml` on real conversions."""

import contextlib
import functools
import sys

import coremltools as ct
import pytest
import torch
import torch.nn.functional as F
from coreml_support import function_in, lowering, partitioner
from coremltools.converters.mil.frontend.milproto.load import load
from executorch.exir import to_edge_transform_and_lower
from recordings import xnnpack
from support import Composed, compare_case, export, line_of
from torch import nn

import numgap
from numgap.errors import InputError, TargetError
from numgap.numerics.metrics import identical
from numgap.targets.base import Job, Settings
from numgap.targets.child import Child
from numgap.targets.coreml import target as coreml
from numgap.targets.coreml.device.prediction import child_loader
from numgap.targets.coreml.simulator.interpreter import Interpreter

X = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))


def two_layers():
    first, second = nn.Linear(64, 64), nn.Linear(64, 64)
    return Composed(lambda m, x: m.second(m.first(x).relu()), first=first, second=second)


def kernels(result):
    return [site.kernel for site in result.sites if site.kernel]


def test_an_overflow_is_blamed_on_the_squaring_line():
    result = compare_case("fp16_rmsnorm_square", "coreml")
    first = result.findings[0]
    assert (first.module, first.lines[0].line, first.cause) == ("blocks.1.norm", 16, "overflow")
    assert (result.verdict, result.simulated, result.unmatched) == ("precision", True, [])
    assert next(stage.snr_db for stage in result.stages if stage.name == "converted") > 120


def test_a_lost_threshold_is_the_converters_fault_also_from_the_cache():
    def forward(m, x):
        hidden = m.linear(x) * 3
        return F.softplus(hidden, threshold=1).tanh()

    model = Composed(forward, linear=nn.Linear(64, 8))
    results = [numgap.compare(model, X, target="coreml") for _ in range(2)]
    assert [result.cached for result in results] == [False, True]
    for result in results:
        [fault] = [finding for finding in result.findings if finding.fault]
        assert (fault.stage, fault.cause) == ("converted", "conversion")
        assert fault.lines[0].line == line_of(forward, "softplus")


@pytest.mark.parametrize(("version", "precision"), [("iOS17", "FLOAT16"), (None, "FLOAT32")])
def test_a_fault_below_the_rounding_of_float16_is_found(version, precision):
    model = Composed(lambda m, x: F.gelu(x, approximate="tanh"))
    result = numgap.compare(model, X, target="coreml", lower=lowering(version, precision))
    assert (result.verdict, result.findings[0].stage) == ("fault", "converted")


def test_a_converters_fault_is_found_behind_an_overflow():
    model = Composed(lambda _, x: F.softplus(x * x / 60000, threshold=1))
    result = numgap.compare(model, 260 * (1 + torch.rand(64)), target="coreml")
    found = {(finding.cause, finding.stage, finding.ops[-1]) for finding in result.findings}
    assert {
        ("overflow", "target", "aten.mul"),
        ("conversion", "converted", "aten.softplus"),
    } <= found


def test_a_result_that_overflows_only_when_it_is_cast_is_blamed_on_its_maker():
    model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16))
    model[0].weight.data *= 1e6
    first = numgap.compare(model, torch.randn(4, 16), target="coreml").findings[0]
    assert (first.module, first.cause) == ("0", "overflow")


def test_what_mil_leaves_open_is_no_fault():
    model = Composed(lambda _, x: F.interpolate(x, scale_factor=1.7))
    result = numgap.compare(model, torch.randn(1, 3, 6, 6), target="coreml")
    assert result.verdict == "precision" and "does not define" in result.findings[0].explanation


def test_fused_and_transposed_values_are_not_mistaken_for_the_models():
    def forward(m, x):
        x = m.norm(m.conv(x))
        # The converter cancels the transposes, and the shape cannot tell.
        x = x.permute(0, 2, 3, 1).tanh().exp().permute(0, 3, 1, 2)
        values, places = x.max(1)
        left, right = x.chunk(2, 1)
        return left * values - right * places

    model = Composed(forward, conv=nn.Conv2d(4, 4, 1), norm=nn.BatchNorm2d(4))
    model.norm.running_var.uniform_(0.5, 2)
    result = numgap.compare(model, torch.randn(1, 4, 4, 4), target="coreml")
    assert (result.verdict, result.unmatched) == ("precision", [])
    assert (result.sites[0].ops, result.sites[0].kernel) == (
        ["aten.conv2d", "aten.batch_norm"],
        "Core ML conv",
    )
    assert [kernel.rpartition(" ")[2] for kernel in kernels(result)[1:5]] == [
        "reduce_max",
        "reduce_argmax",
        "split",
        "split",
    ]


def test_operators_between_partitions_run_in_pytorch():
    def forward(m, x):
        hidden = m.linear(x).asinh().reshape(3, 2, 4)
        return hidden.prod(1).cos() + (hidden > 0).sum(1)

    model = Composed(forward, linear=nn.Linear(64, 8))
    result = numgap.compare(model, X, target="coreml")
    assert (result.verdict, result.unmatched) == ("precision", [])
    assert result.snr_db > 55
    assert {"Core ML linear", "PyTorch asinh", "PyTorch prod", "Core ML cos"} <= {*kernels(result)}
    assert any(
        "ran in PyTorch" in note and "aten.asinh, aten.prod" in note for note in result.notes
    )


def test_what_xnnpack_takes_over_runs_in_pytorch():
    def lower(exported):
        coreml_first = partitioner(skip_ops_for_coreml_delegation=["aten.linear.default"])
        return to_edge_transform_and_lower(exported, partitioner=[coreml_first, *xnnpack()])

    result = numgap.compare(two_layers(), X, target="coreml", lower=lower)
    assert (result.verdict, result.unmatched) == ("precision", [])
    assert [kernel.partition(" ")[0] for kernel in kernels(result)] == [
        "PyTorch",
        "Core",
        "PyTorch",
    ]
    assert any("XnnpackBackend was given ran in PyTorch" in note for note in result.notes)


def test_a_program_without_delegates_runs_with_its_branches_and_sizes():
    def forward(m, x):
        y = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (m.linear(x),))
        left, right = y.reshape(x.shape[0] * 2, 4).split(2, 1)
        return (left * right).to(torch.float64)

    result = numgap.compare(
        Composed(forward, linear=nn.Linear(64, 8)),
        X,
        target="coreml",
        samples=[(X.abs(),), (-X.abs().repeat(2, 1),)],
        dynamic_shapes=(({0: torch.export.Dim("rows", min=2, max=8)},),),
        lower=to_edge_transform_and_lower,
    )
    assert (result.verdict, result.unmatched) == ("match", [])


def test_dynamic_shapes_inside_the_delegate():
    def forward(m, x):
        scores = (x + torch.where(x > 1, -9.0, 0.0)).reshape(x.shape[0], 4, 16)
        return scores.softmax(-1) + torch.arange(x.shape[0])[:, None, None]

    result = numgap.compare(
        Composed(forward),
        X,
        target="coreml",
        samples=[(X,), (torch.randn(7, 64),)],
        dynamic_shapes=(({0: torch.export.Dim("rows", min=2, max=8)},),),
    )
    assert (result.verdict, result.unmatched) == ("precision", [])
    assert result.snr_db > 60
    assert "Core ML softmax" in kernels(result)


class Cache(nn.Module):
    def __init__(self, first=0.0):
        super().__init__()
        self.linear, self.inner = nn.Linear(4, 4), nn.Module()
        self.inner.register_buffer("keys", torch.full((3, 4), first))
        self.eval()

    def forward(self, x, position):
        self.inner.keys[position] = self.linear(x)
        scores = x @ self.inner.keys.T
        return torch.where(scores > 0, scores, 0.1 * scores).asinh().sum()


STEPS = [(X[:1, 4 * at : 4 * at + 4].clone(), torch.tensor([at])) for at in range(3)]


@pytest.mark.parametrize("lower", [None, lowering(take_over_mutable_buffer=False)])
@pytest.mark.parametrize("first", [0.0, 1.0])
def test_state_carries_over_and_starts_as_zeros(first, lower):
    result = numgap.compare(Cache(first), STEPS[0], target="coreml", samples=STEPS, lower=lower)
    assert [f.cause for f in result.findings if f.fault] == ["state"] * bool(first)
    assert (result.snr_db > 50) == (not first)


def test_core_mls_quantizer_with_a_sum_that_the_converter_rescales(monkeypatch):
    from executorch.backends.apple.coreml.quantizer import _coreml_quantizer_utils as patterns

    # It exports a pattern for each layer with each activation, which takes a minute.
    monkeypatch.setattr(patterns, "_supported_activations", (F.relu,))
    monkeypatch.setattr(patterns, "_supported_activations_no_inplace", ())

    def forward(m, x):
        return m.second((m.first(x) + x).relu())

    model = Composed(forward, first=nn.Linear(64, 64), second=nn.Linear(64, 8))
    result = numgap.compare(model, X, target="coreml", quantize="int8")
    assert (result.verdict, result.unmatched) == ("precision", [])
    assert result.findings[0].stage == "quantized"
    assert 25 < result.snr_db < 50


def test_weights_that_the_converter_compresses_are_blamed_layer_by_layer():
    weights = {"mode": "linear_symmetric", "dtype": "int4", "granularity": "per_block"}
    model = two_layers()
    result = numgap.compare(model, X, target="coreml", lower=lowering("iOS18", weights=weights))
    assert result.verdict == "precision"
    assert {(f.module, f.cause) for f in result.findings[:2]} == {
        ("first", "weight_rounding"),
        ("second", "weight_rounding"),
    }
    assert "int4" in result.findings[0].explanation


def test_bytes_built_elsewhere_show_their_outputs():
    model = Composed(lambda m, x: F.softplus(x * 3, threshold=1))
    data = lowering()(torch.export.export(model, (X,))).to_executorch().buffer
    result = numgap.compare(model, X, target="coreml", lower=lambda _: data)
    assert (result.verdict, result.findings[0].stage) == ("fault", "converted")
    assert any("only outputs" in note for note in result.notes)


def test_methods_that_share_their_weights_show_their_outputs():
    model = two_layers()
    other = torch.export.export(model, (X[:1],))

    def lower(exported):
        return lowering("iOS18")({"decode": other, "forward": exported})

    result = numgap.compare(model, X, target="coreml", lower=lower)
    assert (result.verdict, len(result.sites)) == ("precision", 1)
    assert any("no debug information" in note for note in result.notes)


@pytest.mark.parametrize(
    ("units", "message"),
    [
        ("npu", "all, cpu, cpu-gpu, cpu-ne"),
        *[("cpu-ne", "needs macOS")] * (sys.platform != "darwin"),
    ],
)
def test_compute_units_are_checked(units, message):
    with pytest.raises(InputError, match=message):
        numgap.compare(two_layers(), X, target="coreml", compute_units=units)


def test_the_partitioners_reasons_are_given_for_every_node():
    def forward(m, x):
        x = x.acosh().sin().acosh()
        return torch.add(x, x.cos(), alpha=2).prod(0).tanh()

    lower = lowering(skip_ops_for_coreml_delegation=["aten.cos.default"])
    report = numgap.delegation(Composed(forward), X, target="coreml", lower=lower)
    left = [(node.op, node.cause) for node in report.nodes if not node.delegated]
    assert left == [
        *[("aten.acosh", "operator")] * 2,
        ("aten.cos", "configuration"),
        ("aten.add", "constraint"),
        ("aten.prod", "operator"),
    ]
    assert "alpha != 1" in next(node.reason for node in report.nodes if node.op == "aten.add")
    assert any("--etdump" in note for note in report.notes)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A program with state, two partitions, and inner values of every type."""
    program = export(Cache(), *STEPS[0]).float_program
    folder = tmp_path_factory.mktemp("coreml")
    job = Job(program, folder, None, 60, Settings(), contextlib.nullcontext)
    coreml.CoreMLTarget().build(job)
    return coreml._built(job, STEPS)


def interpret(package, partition, change=lambda function, inputs: inputs):
    """Loads a package from its files, once coremltools has accepted them."""
    model = ct.models.MLModel(str(package), skip_model_load=True)
    spec, function = model.get_spec(), function_in(package)
    reloaded = load(spec, spec.specificationVersion, model.weights_dir).functions["main"]
    described = [(o.name, tuple(o.type.multiArrayType.shape)) for o in spec.description.output]
    assert described == [(output.name, output.shape) for output in reloaded.outputs]
    interpreter = Interpreter(function)
    return lambda inputs: interpreter.run(change(function, inputs), function.outputs)


def test_the_package_with_probes_reloads_and_gives_the_same_values(built):
    simulated, trace = built.simulate(), built.run_packages(interpret)
    assert (trace.faithful, trace.simulated) == (True, False)
    assert any("never been tried" in note for note in trace.notes)
    for ours, expected in zip(trace.calls, simulated.calls, strict=True):
        assert all(map(identical, ours.outputs, expected.outputs))
        assert ours.tensors.keys() == expected.tensors.keys()
        assert {t.dtype for t in ours.tensors.values()} >= {torch.float32, torch.bool}
        assert all(t.double().equal(expected.tensors[n].double()) for n, t in ours.tensors.items())


def test_a_probe_that_changes_the_outputs_is_given_up(built):
    def change(function, inputs):
        producers = function.producers()
        probes = [producers[name] for name in function.outputs if name.startswith("numgap")]
        is_probed = any(producers[op.inputs["x"][0]].kind == "linear" for op in probes)
        return {n: t * 2 if is_probed and t.is_floating_point() else t for n, t in inputs.items()}

    simulated = built.simulate()
    trace = built.run_packages(functools.partial(interpret, change=change))
    assert simulated.calls[0].tensors.keys() - trace.calls[0].tensors.keys() == {"linear"}
    assert trace.faithful
    assert identical(trace.calls[-1].outputs[0], simulated.calls[-1].outputs[0])


def test_the_child_gets_as_far_as_core_ml_itself(built):
    child = Child("numgap.targets.coreml.device.runner")
    refused = pytest.raises(TargetError, match=r"loading the program.*only on macOS")
    try:
        with contextlib.nullcontext() if sys.platform == "darwin" else refused:
            assert built.run_packages(child_loader(child, "CPU_ONLY", 120)).faithful
    finally:
        child.stop()
