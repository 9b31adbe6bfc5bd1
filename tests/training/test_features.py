"""Features of the user's own: ours, and those written for Transformer Engine."""

import enum
import json
import sys
from dataclasses import dataclass, field
from typing import Literal

import pytest
import torch
from support import run_numgap
from torch import nn
from watching import Net, logging, loss_of, one_step, section, table, watch

import numgap
import numgap.compat.transformer_engine as debug_api

OURS = """\
import numgap
from limits import DEFAULT


class Above(numgap.Feature):
    limit: float = DEFAULT

    def inspect(self, tensor, context):
        return {"above": (tensor > self.limit).double().mean()}
"""

THEIRS = """\
from typing import Optional

import torch

import nvdlfw_inspect.api as debug_api
from nvdlfw_inspect.logging import MetricLogger
from nvdlfw_inspect.registry import Registry, api_method
from transformer_engine.debug.features.api import TEConfigAPIMapper
from transformer_engine.pytorch.tensor import QuantizedTensor, Quantizer


@Registry.register_feature(namespace="transformer_engine")
class Large(TEConfigAPIMapper):
    asked = 0

    @api_method
    def inspect_tensor_enabled(self, config, layer_name, tensor_name, iteration):
        self.asked += 1
        is_last = iteration >= config.get("last", 99)
        return iteration % config["freq"] == 0, None if is_last else iteration + config["freq"]

    @api_method
    def inspect_tensor(
        self,
        config,
        layer_name,
        tensor_name,
        iteration,
        tp_group: torch.distributed.ProcessGroup,
        tensor: torch.Tensor,
        rowwise_quantized_tensor: Optional[torch.Tensor | QuantizedTensor] = None,
        quantizer: Optional[Quantizer] = None,
    ):
        assert "enabled" not in config and config["tensor"] == tensor_name
        assert debug_api.get_tensor_reduction_group() is None
        name = f"{layer_name}_{tensor_name}"
        MetricLogger.log_scalar(f"{name}_large", (tensor > config["bar"]).sum(), iteration)
        MetricLogger.log_scalar("asked", self.asked, iteration)
        if quantizer is not None:
            values = rowwise_quantized_tensor.dequantize()
            assert torch.equal(values, quantizer(tensor).dequantize())
            MetricLogger.log_scalar(f"{name}_levels", len(values[0].unique()), iteration)


@Registry.register_feature(namespace="transformer_engine")
class Always(TEConfigAPIMapper):
    @api_method
    def inspect_tensor_postquantize_enabled(self, config, layer_name, **kwargs):
        return True

    @api_method
    def inspect_tensor_postquantize(self, config, layer_name, iteration, rowwise, **kwargs):
        MetricLogger.log_scalar(f"{layer_name}_rowwise_{rowwise}", 1, iteration)


@Registry.register_feature(namespace="transformer_engine")
class Negate(TEConfigAPIMapper):
    @api_method
    def modify_tensor_enabled(self, config, layer_name, gemm, tensor_name, iteration):
        return iteration == 1

    @api_method
    def modify_tensor(
        self, config, layer_name, gemm, tensor_name, tensor, iteration, default_quantizer, out=None
    ):
        assert config["gemm"] == gemm
        return -tensor if default_quantizer is None else default_quantizer(-tensor)


@Registry.register_feature(namespace="transformer_engine")
class WarmUp(TEConfigAPIMapper):
    @api_method
    def fp8_gemm_enabled(self, config, layer_name, gemm, iteration):
        return iteration >= config["steps"], iteration + 1
"""
STEM = {"exact_layer_names": ["stem"]}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "features" / "nested").mkdir(parents=True)
    (tmp_path / "features" / "ours.py").write_text(OURS)
    (tmp_path / "features" / "limits.py").write_text("DEFAULT = 0.5\n")
    (tmp_path / "features" / "train.py").write_text("raise SystemExit('a script was run')\n")
    (tmp_path / "features" / "nested" / "theirs.py").write_text(THEIRS)
    return tmp_path / "features"


def test_a_feature_from_a_folder_pools_by_size(folder):
    batches = [torch.ones(1, 32), torch.zeros(3, 32)]
    config = section(STEM, Above={"tensors": ["activation"]})
    logged = one_step(Net(), config, *batches, feature_dirs=folder)
    assert logged == {("stem", "activation", "above"): 0.25}
    with pytest.raises(numgap.InputError, match=r"Unknown feature 'Above'.*feature_dirs"):
        watch(Net(), config)


def test_a_feature_from_an_entry_point(folder, monkeypatch):
    installed = folder / "my_features-1.0.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: my-features\nVersion: 1.0\n")
    entries = (
        "[numgap.features]\nHigh = ours:Above\nBig = nested.theirs:Large\nOdd = limits:DEFAULT"
    )
    (installed / "entry_points.txt").write_text(entries)
    monkeypatch.syspath_prepend(folder)
    settings = {"tensors": ["activation"]}
    config = section(STEM, High=settings | {"limit": 2}, Big=settings | {"freq": 1, "bar": 0})
    logged = one_step(Net(), config, torch.ones(1, 32))
    assert (logged["stem", "activation", "above"], logged["stem", "activation", "large"]) == (0, 32)
    with pytest.raises(numgap.InputError, match="is no feature"):
        watch(Net(), section(Odd=settings))
    # An imported class stays known by its name.
    sys.modules.pop("ours").Above.__name__ = "Unloaded"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (OURS + "\n1 / 0\n", r"bad\.py:11: .*ZeroDivisionError"),
        (OURS + "\ndef (\n", r"bad\.py:11: .*SyntaxError"),
        (OURS, "both define Above"),
        (OURS.replace("Above", "FakeQuant"), "and numgap both define FakeQuant"),
    ],
)
def test_a_bad_feature_file(folder, text, message):
    (folder / "bad.py").write_text(text)
    with pytest.raises(numgap.InputError, match=message):
        watch(Net(), feature_dirs=[folder])


def test_a_missing_folder_is_refused_unless_it_is_transformer_engines_own(tmp_path):
    with pytest.raises(numgap.InputError, match="no feature folder"):
        watch(Net(), feature_dirs=tmp_path / "absent")
    with watch(Net(), feature_dirs=["/path/to/transformer_engine/debug/features"]) as watcher:
        assert watcher.layers


@dataclass
class Drift(numgap.Feature):
    """Has state, which each tensor of each layer keeps for itself."""

    norm: Literal["l1", "max"]
    scales: list[float] = field(default_factory=list)
    pooling = {"drift": "max"}  # noqa: RUF012

    def __post_init__(self):
        self.last = None
        if any(scale < 0 for scale in self.scales):
            raise ValueError("A scale is negative.")

    def inspect(self, tensor, context):
        last, self.last = self.last, tensor.clone()
        return None if last is None else {"drift": (tensor - last).abs().max()}


def test_a_class_in_the_script_keeps_state_for_each_tensor():
    model = Net(depth=0)
    with watch(model, section(Drift={"tensors": ["weight"], "norm": "max"})) as watcher:
        for step in range(2):
            model.head.weight.data += step * 0.5
            model(torch.randn(2, 32))
            logged = table(watcher.step())
    assert logged == pytest.approx(
        {("stem", "weight", "drift"): 0, ("head", "weight", "drift"): 0.5}
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "Drift needs 'norm'"),
        ({"norm": "l2"}, "Unknown norm 'l2'"),
        ({"norm": "l1", "scale": [1]}, "Did you mean 'scales'"),
        ({"norm": "l1", "scales": ["a"]}, "must be a number"),
        ({"norm": "l1", "scales": [-1]}, "A scale is negative"),
    ],
)
def test_parameters_are_checked_by_their_types(settings, message):
    with pytest.raises(numgap.InputError, match=message):
        watch(Net(), section(Drift={"tensors": ["weight"], **settings}))


class Side(enum.Enum):
    LOW = "low"
    HIGH = "high"


class Typed(numgap.Feature):
    limit: float = 1.0
    levels: list[float] = [0.5]  # noqa: RUF012
    span: tuple[float, float] = (0, 1)
    side: Side = Side.LOW
    weights: dict[str, float] | None = None
    unchecked: "NotImported" = None  # noqa: F821

    def __init__(self):
        self.levels.append(self.limit)

    def inspect(self, tensor, context):
        return {"x": sum([*self.levels, *self.span]) + 100 * (self.side is Side.HIGH)}


class Raised(Typed):
    limit = 5.0


def test_settings_are_inherited_overridden_and_not_shared():
    config = section(Raised={"tensors": ["weight"], "span": [10, 20], "side": "high"})
    assert list(one_step(Net(depth=0), config, torch.ones(1, 32)).values()) == [135.5] * 2


@pytest.mark.parametrize("wrong", [{"span": "abc"}, {"side": "top"}, {"weights": {"a": "b"}}])
def test_settings_of_compound_types_are_checked(wrong):
    with pytest.raises(numgap.InputError, match=r"must|Unknown side"):
        watch(Net(), section(Typed={"tensors": ["weight"]} | wrong))


def test_the_latest_definition_of_a_name_wins_and_may_not_take_the_schedules_keys():
    def define(base, value, **members):
        return type(
            "Cell", (base,), {"inspect": lambda *_: {"x": value}, "__module__": "cells", **members}
        )

    config, kept = section(STEM, Cell={"tensors": ["weight"]}), [define(numgap.Feature, 1)]
    kept.append(define(Typed, 2))
    assert list(one_step(Net(), config, torch.ones(1, 32)).values()) == [2]
    kept.append(define(numgap.Feature, 3, __annotations__={"freq": int}, freq=7))
    with pytest.raises(numgap.InputError, match="reads 'freq' itself"):
        watch(Net(), config)


def test_a_feature_may_derive_from_one_in_another_file(tmp_path):
    (tmp_path / "parent_feature.py").write_text("import numgap\nclass Parent(numgap.Feature): ...")
    child = "class Child(Parent):\n    def inspect(self, tensor, context): return {'x': 4}"
    (tmp_path / "child.py").write_text(f"from parent_feature import Parent\n{child}")
    config = section(STEM, Child={"tensors": ["weight"]})
    assert list(one_step(Net(), config, torch.ones(1, 32), feature_dirs=tmp_path).values()) == [4]


def test_setting_the_step_keeps_a_recipes_history(tmp_path):
    config = section(LogFp8TensorStats={"tensors": ["activation"], "stats": ["scale_inv_max"]})
    debug_api.initialize(config, log_dir=tmp_path, recipe="fp8_delayed_scaling")
    debug_api.infer_and_assign_layer_names(layer := nn.Linear(1, 1))
    for step in (0, 1, 5):
        debug_api.initialize_training_step(step)
        layer(torch.tensor([[7.0]]))
        debug_api.step()
    debug_api.end_debug()
    series = numgap.load_log(tmp_path).series("model", "activation", "scale_inv_max")
    assert series == {0: 1, 1: 1 / 64, 5: 1 / 64}


class Clip(numgap.Feature):
    limit: float

    def modify(self, tensor, context):
        assert (context.layer, context.tensor, context.gemm) == ("", "gradient", "wgrad")
        return tensor.clamp(-self.limit, self.limit)


def test_a_modifying_feature_acts_on_its_gemm_and_steps():
    layer, x = nn.Linear(3, 2), torch.ones(1, 3, requires_grad=True)
    config = section(Clip={"limit": 1, "gemms": ["wgrad"], "tensors": ["gradient"], "freq": 2})
    with watch(layer, config) as watcher:
        for expected in (1, 5):
            dx, dw = torch.autograd.grad(5 * layer(x).sum(), [x, layer.weight])
            assert torch.equal(dw, torch.full((2, 3), float(expected)))
            assert torch.allclose(dx, 5 * layer.weight.sum(0))
            watcher.step()
    config["main"]["FakeQuant"] = {"enabled": True, "quant_format": "INT8"}
    with pytest.raises(numgap.InputError, match="Clip and FakeQuant both modify the gradient"):
        watch(layer, config)


class Careless(numgap.Feature):
    mistake: str

    def inspect(self, tensor, context):
        return {
            "writes": lambda: {"x": tensor.mul_(2).sum()},
            "vector": lambda: {"x": tensor},
            "bare": tensor.sum,
            "raises": lambda: 1 / 0,
            "clashes": lambda: {"max": 1},
        }[self.mistake]()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("writes", "changed the output of 'stem' in step 0 in place"),
        ("vector", r"is a tensor of \[2, 32\]"),
        ("bare", "statistics by name"),
        ("raises", "Careless failed on the output of 'stem' in step 0, with ZeroDivisionError"),
        ("clashes", "LogTensorStats also logs 'max'"),
    ],
)
@pytest.mark.filterwarnings("ignore:module forward hook")
def test_a_features_mistake_is_named(mistake, message):
    config = logging(["output"], ["max"], STEM)
    config["main"]["Careless"] = {"enabled": True, "tensors": ["output"], "mistake": mistake}
    with pytest.raises(numgap.InputError, match=message):
        one_step(Net(), config, torch.randn(2, 32))


def rows_of(config, folder, steps, **options):
    model, rows = Net(depth=0), []
    with watch(model, config, feature_dirs=folder, **options) as watcher:
        for _ in range(steps):
            loss_of(model(torch.linspace(-1, 1, 32)[None])).backward()
            rows += watcher.step()
    return [(row.step, row.metric, row.value) for row in rows]


def test_an_engine_feature_is_asked_only_when_its_gate_says(folder):
    real = sys.modules.get("nvdlfw_inspect")
    config = section(STEM, Large={"tensors": ["activation"], "freq": 3, "bar": 0, "last": 3})
    assert rows_of(config, folder, 10) == [
        (0, "stem_activation_large", 16),
        (0, "asked", 1),
        (3, "stem_activation_large", 16),
        (3, "asked", 2),
    ]
    assert sys.modules.get("nvdlfw_inspect") is real
    assert "transformer_engine" not in sys.modules
    assert (0, "stem_activation_levels", 15) in rows_of(config, folder, 1, recipe="int4")


def test_one_open_gate_does_not_run_the_other_inspectors(folder):
    settings = {"tensors": ["activation"]}
    config = section(STEM, Large=settings | {"freq": 2, "bar": 0}, Always=settings)
    second = [name for step, name, _ in rows_of(config, folder, 2) if step == 1]
    assert second == ["stem_rowwise_True", "stem_rowwise_False"]


@pytest.mark.parametrize("recipe", [None, "int8"])
def test_an_engine_feature_modifies(folder, recipe):
    layer, x, outputs = nn.Linear(4, 4, bias=False), torch.randn(2, 4), []
    config = section(Negate={"gemms": ["fprop"], "tensors": ["weight"]})
    with watch(layer, config, feature_dirs=folder, recipe=recipe) as watcher:
        for _ in range(3):
            outputs.append(layer(x))
            watcher.step()
    assert torch.equal(outputs[1], -outputs[0])
    assert torch.equal(outputs[2], outputs[0])


def test_an_engine_feature_disables_a_gemm(folder):
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    plain, config = layer(x), section(WarmUp={"gemms": ["fprop"], "steps": 2})
    with watch(layer, config, feature_dirs=folder, recipe="int4") as watcher:
        for step in range(4):
            assert torch.equal(layer(x), plain) == (step < 2)
            watcher.step()


def test_a_script_for_the_engines_api(folder, tmp_path):
    config = section(
        {"exact_layer_names": ["model.stem"]},
        Large={"tensors": ["activation"], "freq": 1, "bar": 0},
    )
    config["main"]["LogTensorStats"] = {"enabled": True, "tensors": ["loss"], "stats": ["max"]}
    debug_api.initialize(config_file=config, feature_dirs=[folder], log_dir=tmp_path)
    try:
        with pytest.raises(numgap.InputError, match="infer_and_assign_layer_names"):
            debug_api.step()
        debug_api.infer_and_assign_layer_names(model := Net())
        debug_api.initialize_training_step(40)
        model(torch.ones(1, 32))
        debug_api.base.log_tensor_stats("model.stem", tensor_name="loss", tensor=torch.tensor(2.5))
        debug_api.step()
    finally:
        debug_api.end_debug()
    assert not model.stem._forward_hooks
    name = "nvdlfw_inspect_globalrank-0.log"
    lines = (tmp_path / "nvdlfw_inspect_statistics_logs" / name).read_text().splitlines()
    assert [line.split()[-3:] for line in lines[:2]] == [
        ["model.stem_loss_max", "iteration=000040", "value=2.5000"],
        ["model.stem_activation_large", "iteration=000040", "value=32.0000"],
    ]
    assert "model.stem: Large (activation)" in (tmp_path / "nvdlfw_inspect_logs" / name).read_text()


def test_inspecting_features_run_on_a_comparisons_tensors(folder, tmp_path):
    config = section(
        {"layer_classes": ["GELU"]},
        Above={"tensors": ["output"], "limit": 0.1},
        Large={"tensors": ["output"], "freq": 2, "bar": 0},
        LogTensorStats={"tensors": ["output", "gradient"], "stats": ["l2_norm"]},
        FakeQuant={"quant_format": "INT8"},
    )
    samples = [torch.randn(4, 32), torch.randn(4, 32)]
    options = {"samples": samples, "watch": config, "feature_dirs": folder, "out": tmp_path / "run"}
    result = numgap.compare(Net(depth=1).eval(), samples[0], target="bf16", **options)
    [site] = [site for site in result.sites if site.module == "blocks.0.act"]
    found = {(row.sample, row.stat): (row.reference, row.target) for row in result.statistics}
    assert {row.site for row in result.statistics} == {site.name}
    assert ((0, "large") in found, (1, "large") in found) == (True, False)
    for sample in (0, 1):
        reference, _, target = (tensor.double() for tensor in result.tensors(site, sample))
        assert found[sample, "l2_norm"] == pytest.approx(
            [float(x.norm()) for x in (reference, target)]
        )
        assert found[sample, "above"] == tuple(
            (x > 0.1).double().mean() for x in (reference, target)
        )
    assert "apply only to training: FakeQuant" in result.notes[-1]
    assert numgap.load(tmp_path / "run").statistics == result.statistics


def test_the_command_takes_a_config_too(folder, tmp_path):
    model = (
        "import torch\ndef build():\n    return torch.nn.ReLU(), (torch.tensor([0.0, 1, 2, 3]),)\n"
    )
    (tmp_path / "model.py").write_text(model)
    config = section({"layer_name_regex_pattern": ".*"}, Above={"tensors": ["activation"]})
    (tmp_path / "debug.yaml").write_text(json.dumps(config))
    options = ["--target", "fp16", "--watch", tmp_path / "debug.yaml", "--feature-dir", folder]
    done = run_numgap("compare", tmp_path / "model.py", *options)
    assert ["relu", "0", "above", "0.75", "0.75"] in map(str.split, done.stdout.splitlines())
