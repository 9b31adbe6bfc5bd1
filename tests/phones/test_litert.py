"""LiteRT and its converter. `make test-phones` installs them and runs these."""

import random
import re
import sys

import litert_torch
import pytest
import torch
from doc_examples import run_examples
from support import ROOT, Composed, line_of
from torch import nn

import numgap
from numgap.testing import check_target

sys.path += [str(ROOT / "benchmarks" / name) for name in ("phones", "location")]
import in_litert
import networks


def forward(m, x):
    hidden = m.norm(m.conv(x)).relu()
    hidden = m.wide(hidden.flatten(2)).transpose(1, 2).relu()
    return m.head(nn.functional.leaky_relu(hidden, 0.2))


def model():
    torch.manual_seed(0)
    layers = {"conv": nn.Conv2d(3, 8, 3), "norm": nn.BatchNorm2d(8), "wide": nn.Linear(36, 16)}
    return Composed(forward, **layers, head=nn.Linear(8, 4)), torch.randn(2, 3, 8, 8)


def test_the_page(tmp_path, monkeypatch, capfd):
    run_examples(ROOT / "docs" / "litert.md", tmp_path, monkeypatch, capfd)


def test_it_conforms():
    check_target("litert")


@pytest.mark.parametrize("scheme", ["int8", "int8-dynamic"])
def test_a_quantized_model_has_no_fault_and_its_losses_have_lines(scheme):
    result = numgap.compare(*model(), target="litert", quantize=scheme)
    assert (result.verdict, result.faithful) == ("precision", True)
    [site, *_] = (site for site in result.sites if site.module == "wide")
    assert site.lines[0].line == line_of(forward, "m.wide")


def test_a_recurrent_layer_in_dynamic_int8_is_no_fault():
    net = Composed(lambda m, x: m.gru(x)[0], gru=nn.GRU(64, 32))
    result = numgap.compare(
        net, 5 * torch.randn(3, 2, 64), target="litert", quantize="int8-dynamic"
    )
    assert not any(finding.fault for finding in result.findings) and result.snr_db < 60


@pytest.mark.parametrize(("seed", "scheme"), enumerate(in_litert.SCHEMES))
def test_faults_that_are_planted_in_a_file_come_first(seed, scheme, monkeypatch):
    monkeypatch.setattr(in_litert, "FAULTS_IN_A_MODEL", 3)
    net, samples = networks.generate("residual", seed)
    (_, healthy), *planted = in_litert.trials(net, samples[:1], scheme, seed)
    assert not any(finding.fault for finding in healthy.findings)
    for fault, result in planted:
        assert result.findings[0].fault and result.findings[0].module in fault.modules, fault


def branches(m, x):
    hidden = m.norm(m.stem(x))
    return m.head(torch.cat([m.slope(m.left(hidden)), m.right(hidden)], -1))


@pytest.fixture(scope="module")
def rounded_throughout(tmp_path_factory):
    """The converter folds the norm's gain into two layers, and the quantizer rounds inside it."""
    torch.manual_seed(0)
    layers = {name: nn.Linear(32, 32) for name in ("stem", "left", "right")}
    layers |= {"norm": nn.LayerNorm(32), "slope": nn.LeakyReLU(0.2), "head": nn.Linear(64, 8)}
    net, x = Composed(branches, **layers), torch.randn(2, 16, 32)
    nn.init.uniform_(net.norm.weight, 0.5, 1.5)
    return (
        net,
        x,
        in_litert._built(net, [(x,)], "int8", tmp_path_factory.mktemp("int8") / "a.tflite"),
    )


@pytest.mark.parametrize(
    ("operator", "number", "kind", "module"),
    [
        ("MUL", 0, "activation", "norm"),
        ("FULLY_CONNECTED", 1, "scale", "left"),
        ("LEAKY_RELU", 0, "attribute", "slope"),
        ("FULLY_CONNECTED", 3, "bias", "head"),
    ],
)
def test_roundings_hide_no_mistake(rounded_throughout, operator, number, kind, module, tmp_path):
    net, x, data = rounded_throughout
    count = len(in_litert.Edits(data, 0, None).graph.operators)
    edits = (in_litert.Edits(data, n, random.Random(0)) for n in range(count))
    edit = [each for each in edits if each.code == getattr(in_litert.Op, operator)][number]
    assert getattr(edit, kind)()
    (tmp_path / "a.tflite").write_bytes(edit._packed())
    result = numgap.compare(net, x, against=tmp_path / "a.tflite")
    assert [finding.module for finding in result.findings if finding.fault] == [module]


def test_a_rounded_layers_zeros_after_a_relu_are_no_lost_epsilon():
    net, samples = networks.generate("multi_output", 2009)
    _, healthy = next(in_litert.trials(net, samples, "int8-dynamic", 0))
    assert healthy.verdict == "precision"


def test_a_file_may_take_its_channels_last_and_needs_no_converter(tmp_path, monkeypatch):
    net, x = model()
    turned = litert_torch.to_channel_last_io(net, args=[0]).eval()
    litert_torch.convert(turned, (x.permute(0, 2, 3, 1),)).export(str(tmp_path / "a.tflite"))
    monkeypatch.setitem(sys.modules, "litert_torch", None)
    result = numgap.compare(net, x, against=tmp_path / "a.tflite")
    assert result.verdict == "match" and any("channels last" in note for note in result.notes)
    with pytest.raises(numgap.InputError, match="Give inputs of the file's shape"):
        numgap.compare(net, x[:1], against=tmp_path / "a.tflite")

    data, choices = (tmp_path / "a.tflite").read_bytes(), random.Random(0)
    for content in (
        b"",
        b"version https://git-lfs",
        *(data[: choices.randrange(2000)] for _ in range(3)),
    ):
        (tmp_path / "b.tflite").write_bytes(content)
        with pytest.raises(numgap.InputError, match=r"Cannot read .*b\.tflite"):
            numgap.compare(net, x, against=tmp_path / "b.tflite")


def test_the_target_is_small_and_nothing_outside_a_target_names_its_runtime():
    source = ROOT / "src" / "numgap"
    own = list((source / "targets" / "litert").glob("*.py"))
    assert sum(len(path.read_text().splitlines()) for path in own) < 600
    for folder, names in {
        "litert": "litert|tflite",
        "qnn": "qnn|qualcomm|htp",
        "arm": "qemu",
    }.items():
        others = (path for path in source.rglob("*.py") if path.parent.name != folder)
        assert [
            path.name for path in others if re.search(rf"(?i)\b({names})", path.read_text())
        ] == []
