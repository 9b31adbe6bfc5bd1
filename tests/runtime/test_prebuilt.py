"""`compare --pte` on programs that were built without numgap."""

import json
import runpy

import pytest
import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.xnnpack_preprocess import XnnpackBackend
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from support import CASES, Composed, quick_quantizer
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import numgap
from numgap.analysis.detect import checks
from numgap.analysis.measurement import Measurement
from numgap.pipeline.prebuilt_targets import CheckedPteTarget
from numgap.targets.executorch.prebuilt.other_side import PteSide
from numgap.targets.executorch.prebuilt.target import PrebuiltTarget

EXPECTED = json.loads((CASES / "expected.json").read_bytes())
INPUTS = (torch.randn(1, 4, 4, 4, generator=torch.Generator().manual_seed(1)),)


class Net(nn.Module):
    """`change` names one thing that differs from the model that was built."""

    def __init__(self, change=None):
        super().__init__()
        torch.manual_seed(0)
        self.change, dilation = change, 2 if change == "dilation" else 1
        self.conv = nn.Conv2d(4, 4, 3, padding=dilation, dilation=dilation)
        self.norm, self.mix = nn.BatchNorm2d(4), nn.Linear(16, 16)
        self.scale = nn.LayerNorm(16, eps=1e-3 if change == "epsilon" else 1e-5)
        self.norm.running_mean.fill_(0.2 if change == "statistics" else 0.1)
        if change == "weight":
            self.mix.weight.data[3, 2] += 0.01
        if change == "rows":
            self.mix.weight.data = self.mix.weight.data.flip(0)
        self.eval()

    def forward(self, x):
        x = self.norm(self.conv(x))
        x = (x if self.change == "no relu" else x.relu()).flatten(2)
        y = self.mix(self.scale(x))
        y = x - y if self.change == "operands" else y - x
        y = F.silu(y) if self.change == "operator" else F.gelu(y)
        y = y * (2.1 if self.change == "factor" else 2.0)
        return y.relu() if self.change == "more" else y


def write(path, program, target="xnnpack", config=None):
    partitioners = [XnnpackPartitioner()] if target == "xnnpack" else []
    with torch.no_grad():
        built = to_edge_transform_and_lower(program, partitioner=partitioners).to_executorch(config)
    path.write_bytes(built.buffer)
    built.write_tensor_data_to_file(str(path.parent))
    return path


@pytest.fixture(autouse=True)
def runtime_stays(monkeypatch):
    """A file that is not the model's would start the shared runtime anew."""
    for kind in (PrebuiltTarget, PteSide):
        monkeypatch.setattr(kind, "rest", lambda self: None)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    exported = torch.export.export(Net(), INPUTS)
    found = {
        name: write(folder / f"{name}.pte", exported, name) for name in ("xnnpack", "portable")
    }
    prepared = prepare_pt2e(exported.module(), quick_quantizer())
    prepared(*INPUTS)
    quantized = torch.export.export(convert_pt2e(prepared), INPUTS)
    return found | {"int8": write(folder / "int8.pte", quantized)}


@pytest.mark.parametrize(
    "case",
    [
        "xnn_relu_then_hardtanh",
        "xnn_addmm_scales",
        "portable_channels_last_flip",
        "portable_delay_line_second_run",
    ],
)
def test_a_real_fault_is_blamed_without_lowering(case, tmp_path, monkeypatch):
    expected, path = EXPECTED[case], CASES / f"{case}.py"
    exported = torch.export.export(*runpy.run_path(str(path))["build"]())
    pte = write(tmp_path / "model.pte", exported, expected["target"])
    monkeypatch.delattr(XnnpackBackend, "preprocess")
    result = numgap.compare(path, pte=pte)
    [finding] = result.findings
    assert (result.verdict, result.target, result.faithful) == ("fault", expected["target"], True)
    assert (finding.module, finding.cause) == (expected["module"], expected["cause"])
    assert expected["line"] in [line.line for line in finding.lines]


def test_int8_has_the_findings_of_a_build_of_our_own(files):
    given = numgap.compare(Net(), INPUTS, pte=files["int8"], quantizer=quick_quantizer())
    own = numgap.compare(Net(), INPUTS, target="xnnpack", quantizer=quick_quantizer())
    assert (given.verdict, given.snr_db, given.unmatched) == ("precision", own.snr_db, [])
    assert [(f.site, f.cause, pytest.approx(f.share, abs=1e-3)) for f in given.findings] == [
        (f.site, f.cause, f.share) for f in own.findings
    ]


@pytest.mark.parametrize("kind", ["xnnpack", "portable", "int8"])
def test_a_fault_at_any_site_would_be_passed_on(files, kind, monkeypatch):
    vouched = []

    def run(self, job, samples):
        trace = PrebuiltTarget.run(self, job, samples)
        measurement = Measurement(job.program.graph, samples, trace)
        for name, check in checks.check_all(measurement).items():
            self.require_same(job, check.subgraph.ops, measurement.actual[0], measurement.observed)
            vouched.append(name)
        return trace

    monkeypatch.setattr(CheckedPteTarget, "run", run)
    quantizer = quick_quantizer() if kind == "int8" else None
    result = numgap.compare(Net(), INPUTS, pte=files[kind], quantizer=quantizer)
    assert result.verdict == ("precision" if quantizer else "match") and len(vouched) >= 8


@pytest.mark.parametrize(
    ("kind", "change", "module", "cause", "text"),
    [
        ("portable", "weight", "mix", "weights", "in 1 of its 256 values"),
        ("xnnpack", "rows", "mix", "weights", "rows in another order"),
        ("int8", "rows", "mix", "weights", "rows in another order"),
        ("xnnpack", "statistics", "norm", "weights", "an offset of 0.1"),
        ("xnnpack", "factor", "", "kernel", "multiplies by 2.0, not 2.1"),
        ("xnnpack", "dilation", "conv", "unknown", "part between the inputs and"),
        ("portable", "epsilon", "scale", "kernel", "eps=1e-05, where the model has 0.001"),
        ("xnnpack", "operands", "", "kernel", "sub is -1 times"),
        ("xnnpack", "operator", "", "kernel", "gelu in place of silu"),
        ("xnnpack", "no relu", "norm", "kernel", "has a relu after"),
        ("portable", "more", "", "kernel", "leaving out the relu"),
    ],
)
def test_another_models_file_gives_the_difference_and_blames_no_kernel(
    files, kind, change, module, cause, text
):
    result = numgap.compare(Net(change), INPUTS, against=files[kind])
    [finding] = [finding for finding in result.findings if finding.fault]
    assert (finding.module, finding.cause) == (module, cause) and text in finding.explanation
    assert result.against == str(files[kind]) and "instruction" in finding.other.names[0]


def test_a_quantized_file_needs_no_quantizer(files):
    given = numgap.compare(Net(), INPUTS, pte=files["int8"], quantizer=quick_quantizer())
    read = numgap.compare(Net(), INPUTS, pte=files["int8"])
    assert (given.against, read.verdict) == (None, "precision")
    assert read.snr_db == pytest.approx(given.snr_db)
    assert [site.module for site in read.sites if site.kind == "weight"].count("mix") >= 1
    assert sum(site.share for site in read.sites) == pytest.approx(1, abs=0.05)


def test_only_a_build_of_the_model_can_go_to_a_device(files, tmp_path):
    with pytest.raises(numgap.InputError, match="it is quantized, and the model is not"):
        numgap.probe(Net(), INPUTS, pte=files["int8"], out=tmp_path)


def test_other_inputs_and_damaged_files_are_refused(files, tmp_path):
    with pytest.raises(numgap.InputError, match=r"its input 0 is float32\[1, 4, 4, 4\]"):
        numgap.compare(Net(), torch.ones(2, 4, 4, 4), pte=files["xnnpack"])
    cut = tmp_path / "cut.pte"
    cut.write_bytes(files["xnnpack"].read_bytes()[:-200])
    with pytest.raises(numgap.InputError, match="cut short"):
        numgap.compare(Net(), INPUTS, pte=cut)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def encode(self, x):
        return self.linear(x).tanh()


def test_another_method_with_its_weights_beside_it(tmp_path):
    model = Encoder().eval()
    methods = {
        "decode": torch.export.export(nn.Sigmoid(), INPUTS),
        "encode": torch.export.export(Composed(Encoder.encode, linear=model.linear), INPUTS),
    }
    config = ExecutorchBackendConfig(external_constants=True)
    pte = write(tmp_path / "model.pte", methods, "portable", config)
    result = numgap.compare(model, INPUTS, pte=pte, method="encode")
    assert (result.verdict, len(result.sites)) == ("match", 2)
    with pytest.raises(numgap.InputError, match="--method: decode, encode"):
        numgap.compare(model, INPUTS, pte=pte)
    model.linear.bias.data += 1
    [finding] = numgap.compare(model, INPUTS, pte=pte, method="encode").findings
    assert (finding.module, finding.cause) == ("linear", "weights")
    next(tmp_path.glob("*.ptd")).unlink()
    with pytest.raises(numgap.InputError, match=r"keeps its weights in a \.ptd file"):
        numgap.compare(model, INPUTS, pte=pte, method="encode")


def test_what_cannot_be_tied_is_listed(tmp_path):
    model = Composed(lambda m, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) * 2)
    pte = write(tmp_path / "model.pte", torch.export.export(model, INPUTS), "portable")
    result = numgap.compare(model, INPUTS, pte=pte)
    assert result.verdict == "match"
    assert {"sin", "cos"} <= {text.split()[1] for text in result.unmatched}


def test_a_built_program_can_go_to_a_device(files, tmp_path):
    kit = numgap.probe(Net(), INPUTS, pte=files["xnnpack"], out=tmp_path)
    assert {"relu", "linear", "gelu"} <= set(kit.probes)
    assert (tmp_path / "plain.pte").read_bytes() == files["xnnpack"].read_bytes()
