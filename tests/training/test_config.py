"""Configs: what they select, when it runs, and what is said about a mistake."""

import codecs
import re

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from watching import Block, Net, logging, loss_of, section, watch

import numgap
from numgap.storage import yaml_document
from numgap.training.config.sections import read_config
from numgap.training.features.catalogue import Catalogue

CONFIG = """\
# Größen der MLP
mlp:
  enabled: true
  layers:
    layer_types: [fc1]
  transformer_engine:
    LogTensorStats:
      enabled: True
      freq: 4
      stats: [min, max]
      tensors: [activation, weight]
      tensors_struct:
        - {tensor: weight, stats: [l2_norm]}
        - tensor: dgrad
          stats: [std]
          start_step: 8
        - {tensor: weight, stats: [mean]}
    FakeQuant:
      enabled: false
      anything: goes
spare:
  enabled: false
"""


def logged_by(config, steps=1):
    model, rows = Net(depth=1), []
    with watch(model, config) as watcher:
        for _ in range(steps):
            loss_of(model(torch.randn(2, 32))).backward()
            rows += watcher.step()
    return [(row.step, row.tensor, row.stat) for row in rows]


def written(tmp_path, text):
    path = tmp_path / "debug.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


@pytest.mark.parametrize(
    "saved",
    [
        CONFIG,
        CONFIG.replace("\n", "\r\n"),
        codecs.BOM_UTF8 + CONFIG.encode(),
        CONFIG.encode("utf-16"),
        CONFIG.replace("freq: 4", "freq: '4'"),
        "---\n" + CONFIG.replace("True", "yes").replace("[min, max]", "[Min, MAX]") + "...\n",
    ],
)
def test_entries_override_what_encloses_them_and_the_first_wins(tmp_path, saved):
    usual = [("activation", "min"), ("activation", "max"), ("weight", "l2_norm")]
    expected = [(step, *row) for step in (0, 4, 8) for row in usual] + [(8, "dgrad", "std")]
    assert logged_by(written(tmp_path, saved), 10) == expected
    assert logged_by(yaml.safe_load(CONFIG), 10) == expected


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("LogTensorStats", "LogTensorStat", 7, "Did you mean 'LogTensorStats'"),
        ("transformer_engine", "transformer_engin", 6, "Did you mean 'transformer_engine'"),
        ("layer_types", "layer_type", 5, "Did you mean 'layer_types'"),
        ("  layers:", "  layer:", 4, "Did you mean 'layers'"),
        ("[fc1]", "[fc_1]", 5, "No layer's name contains 'fc_1'. Did you mean 'fc1'"),
        ("layer_types: [fc1]", "exact_layer_names: [blocks.0.fc3]", 5, "Did you mean 'blocks.0.fc"),
        ("layer_types: [fc1]", "layer_classes: [Layernom]", 5, "Did you mean 'LayerNorm'"),
        ("layer_types: [fc1]", "layer_name_regex_pattern: '*fc'", 5, "not a regular expression"),
        ("layer_types: [fc1]", "layer_name_regex_pattern: fc9", 4, "names such as 'stem'"),
        ("layer_types: [fc1]", "layer_numbers: [7-4]", 5, "not a layer number"),
        ("freq", "frequency", 9, "Did you mean 'freq'"),
        ("freq: 4", "freq: 0", 9, "at least 1"),
        ("freq: 4", "freq: often", 9, "must be a whole number"),
        ("freq: 4", "start_end_list: [1, 5]", 9, "Give pairs"),
        ("start_step: 8", "start_step: 8\n          end_step: 3", 17, "before they start"),
        ("[std]", "[stdev]", 15, "Did you mean 'std'"),
        ("[std]", "[]", 15, "is empty"),
        ("tensor: dgrad", "tensor: dgard", 14, "Did you mean 'dgrad'"),
        ("tensor: dgrad", "tensors: dgrad", 14, "needs `tensor: NAME`"),
        ("      stats: [min, max]\n", "", 7, "needs 'stats'"),
        ("      enabled: True\n", "", 7, "needs `enabled: true`"),
        ("enabled: True", "enable: True", 8, "Did you mean 'enabled'"),
        ("enabled: True", "enabled: 'no'", 8, "must be true or false"),
        ("freq: 4", "freq: 4\n      freq: 5", 10, "given twice"),
        ("      freq", "\tfreq", 9, "spaces, not tabs"),
        ("[fc1]", "[fc1", 6, "not valid YAML"),
        ("[fc1]", "!!python/name:os.getcwd", 5, "not valid YAML"),
        ("[fc1]", "&loop [*loop]", 5, "too deep"),
        ("spare:", "recipe: mxfp4\nspare:", 21, "Did you mean 'mxfp8'"),
        ("false\n      anything: goes", "true\n      quant_format: FP8E4M4", 20, "'FP8E4M3'"),
        (
            "spare:\n  enabled: false",
            "b: {enabled: true, layers: {layer_numbers: 0}}",
            21,
            "in the sections 'mlp' and 'b'",
        ),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, old, new, line, message):
    path = written(tmp_path, CONFIG.replace(old, new, 1))
    with pytest.raises(numgap.InputError, match=re.escape(message)) as error:
        numgap.watch(Net(), path, tmp_path / "logs")
    assert str(error.value).startswith(f"{path}:{line}: ")
    assert not (tmp_path / "logs").exists()


def test_a_mistake_in_a_dict_is_named_with_its_path():
    place = "config['main']['transformer_engine']['LogTensorStats']['stats'][1]: "
    with pytest.raises(numgap.InputError, match=re.escape(place) + ".*Did you mean 'l2_norm'"):
        watch(Net(), logging(stats=["min", "l2norm"]))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("absent.yaml", "Cannot read the config"),
        ({"a": {"enabled": False}}, "no enabled section"),
        ({"a": {"enabled": True}}, "needs `layers`"),
        (7, "Give a YAML file's path or a dict"),
        (section(LogTensorStats={"stats": ["min"]}), "names no tensors"),
        (section(LogFp8TensorStats={"stats": ["mse"], "tensors": ["wgrad"]}), "cannot take"),
        (section(FakeQuant={"quant_format": "INT8", "freq": 2}), "takes no 'freq'"),
        (section(DisableFP8GEMM={"gemms": ["fprop"], "tensors": ["weight"]}), "takes no 'tensors'"),
        (section(DisableFP8Layer={"gemms": ["fprop"]}), "takes no 'gemms'"),
        (section(DumpTensors={"tensors": ["weight"]}), "Give it a folder"),
        (
            section(FakeQuant={"quant_format": "INT8", "gemms": "fprop", "tensors": "gradient"}),
            "fprop has activation, weight, output",
        ),
        (
            section({"layer_classes": "LayerNorm"}, FakeQuant={"quant_format": "INT8"}),
            "acts on GEMMs",
        ),
        ({"recipe": {"name": "mxfp8", "margin": 1}}, "has no 'margin'"),
    ],
)
def test_configs_that_cannot_work(config, message):
    with pytest.raises(numgap.InputError, match=message):
        watch(Net(), config)


@pytest.mark.parametrize(
    "content", [b"", b"# nothing\n", b"\x80\x00\xff", b"- a\n", b"a: 2020-13-45"]
)
def test_files_that_are_no_config(tmp_path, content):
    with pytest.raises(numgap.InputError, match=r"debug\.yaml"):
        watch(Net(), written(tmp_path, content))


def test_anchors_merge_and_exponents_are_numbers(tmp_path):
    text = "a: &a {x: 1e-3, y: 2}\nb: &b {<<: *a, y: 3}\nc: *b\n"
    assert yaml_document.read_sections(written(tmp_path, text))["c"] == {"x": 0.001, "y": 3}


def selected(layers, model=None):
    with watch(model or Net(depth=3), logging(layers=layers)) as watcher:
        return " ".join(watcher.layers).replace("blocks.", "")


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ({"layer_types": ["all"]}, "stem 0.fc1 0.fc2 1.fc1 1.fc2 2.fc1 2.fc2 head"),
        ({"layer_name_regex_pattern": ".*"}, "stem 0.fc1 0.fc2 1.fc1 1.fc2 2.fc1 2.fc2 head"),
        ({"layer_name_regex_pattern": r"s\.[02].*1"}, "0.fc1 2.fc1"),
        ({"layer_name_regex_pattern": r"^model\.blocks\.1"}, "1.fc1 1.fc2"),
        ({"layer_name_regex_pattern": r"1\.(fc2|norm)$"}, "1.norm 1.fc2"),
        ({"layer_name_regex_pattern": "head", "layer_types": ["stem"]}, "head"),
        ({"layer_types": ["blocks.2"]}, "2.fc1 2.fc2"),
        ({"layer_types": ["head", "nor"]}, "0.norm 1.norm 2.norm head"),
        ({"layer_types": ["fc2"], "layer_numbers": [0, "2-7"]}, "0.fc2 2.fc2"),
        ({"layer_numbers": 1}, "1.fc1 1.fc2"),
        ({"layer_types": "stem", "layer_numbers": "all"}, "stem"),
        ({"layer_classes": ["Block", nn.GELU], "layer_numbers": [1]}, "1 1.act"),
        ({"layer_classes": ["torch.nn.LayerNorm"]}, "0.norm 1.norm 2.norm"),
    ],
)
def test_selectors(layers, expected):
    assert selected(layers) == expected


def test_exact_names_leave_the_unlisted_layers_alone():
    assert selected({"exact_layer_names": ["head", "model.blocks.1.norm"]}) == "1.norm head"


def test_a_pipeline_stage_is_numbered_by_its_layers_own_numbers():
    model = Net()
    for number, block in enumerate(model.blocks, start=7):
        block.layer_number = number
    assert selected({"layer_numbers": [8]}, model) == "1.fc1 1.fc2"


def test_wrappers_are_left_out_of_names():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = nn.Sequential(checkpoint_wrapper(Block(4)), torch.compile(Block(4)))
    assert selected({"layer_types": ["fc1"]}, nn.DataParallel(model)) == "0.fc1 1.fc1"


def test_a_section_for_another_model_only_warns():
    config = logging() | {"other": section({"layer_types": ["layernorm_qkv"]})["main"]}
    config["other"].pop("transformer_engine")
    with pytest.warns(UserWarning, match="No layer's name contains 'layernorm_qkv'"):
        assert logged_by(config)


def steps_of(config):
    return sorted({step for step, _, _ in logged_by(config, 10)})


@pytest.mark.parametrize(
    ("schedule", "steps"),
    [
        ({"freq": 3, "start_step": 1}, [3, 6, 9]),
        ({"start_step": 2, "end_step": 4}, [2, 3, 4]),
        ({"end_step": 0, "start_step": None}, [0]),
        ({"start_end_list": [[0, 2], [6, 8]], "freq": 2, "start_step": 7}, [0, 2, 6, 8]),
    ],
)
def test_schedules(schedule, steps):
    assert steps_of(logging(["weight"], ["max"], **schedule)) == steps


def test_an_end_step_of_minus_one_is_unbounded():
    assert steps_of(logging(["weight"], ["max"], start_step=7, end_step=-1)) == [7, 8, 9]


def test_outside_the_namespace_a_list_leaves_out_its_ends_and_tensors_may_have_any_name():
    config = logging(["weight", "router_logits"], ["max"], start_end_list=[[1, 3]])
    config["main"] |= config["main"].pop("transformer_engine")
    assert steps_of(config) == [1, 2]
    with watch(Net(), config, start_step=1) as watcher:
        watcher.inspect("head", "router_logits", torch.tensor([1.0, 5.0]))
        assert watcher.step() == [numgap.Row(1, "head", "router_logits", "max", 5.0)]


WORDS = st.sampled_from(
    [
        *("enabled", "layers", "layer_types", "layer_numbers", "layer_classes", "recipe", "name"),
        *("tensors", "tensors_struct", "tensor", "gemms", "gemms_struct", "gemm", "stats", "freq"),
        *("start_end_list", "weight", "fprop", "min", "mse", "max_blockwise_dynamic_range", "all"),
        *("quant_format", "INT8", "block_size", "exact_layer_names", "layer_name_regex_pattern"),
    ]
)
VALUES = st.recursive(
    WORDS | st.none() | st.booleans() | st.integers(-2, 5) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)
FEATURES = ["LogTensorStats", "LogFp8TensorStats", "FakeQuant", "DisableFP8GEMM", "DumpTensors"]


@given(st.sampled_from(FEATURES), st.dictionaries(WORDS, VALUES, max_size=4), VALUES, VALUES)
def test_any_values_give_a_config_or_a_clear_error(feature, settings, layers, recipe):
    base = {"tensors": ["weight"]}
    configs = [section(**{feature: base | settings}), logging(layers=layers), {"recipe": recipe}]
    for config in configs:
        try:
            assert read_config(config, Catalogue()).sections
        except numgap.InputError as error:
            assert str(error).endswith((".", "?"))
            assert "Error:" not in str(error)
