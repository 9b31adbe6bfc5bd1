"""What earlier releases wrote still opens, with every key and value. Never edit the samples."""

import json
import re
import shutil

import pytest
import torch
from safetensors import safe_open
from support import ROOT, holds

import numgap
from numgap.results import strict_json
from numgap.results.stored.any_folder import open_stored
from numgap.storage.output_folder import OutputFolder
from numgap.targets.executorch.device.manifest import read_manifest

STORED = ROOT / "tests" / "stored"


def stored(path):
    document = json.loads(path.read_bytes())
    return {k: v for k, v in document.items() if k not in ("kind", "sha256", "tensor_file")}


def reproducer(folder):
    return strict_json.structure(stored(folder / "repro.json"), numgap.Reproducer)


@pytest.mark.parametrize("command", ["fix", "delegation", "inspect", "probe", "repro"])
def test_a_commands_document_opens_whole_and_is_known_as_ours(command, tmp_path):
    folder = shutil.copytree(STORED / f"{command}-format-1", tmp_path / "out")
    read = {"probe": read_manifest, "repro": reproducer}.get(command)
    result = read(folder) if read else open_stored(folder).result
    assert holds(json.loads(result.to_json()), stored(folder / f"{command}.json"))
    OutputFolder(folder, command).write('{"format": 2}', {})
    assert stored(folder / f"{command}.json") == {"format": 2}


def test_runs_side_by_side_open_together():
    folder = STORED / "side-by-side-format-1"
    together = open_stored(folder).result
    assert sorted(result.target for result in together.comparisons) == ["bf16", "fp16"]
    for result in together.comparisons:
        assert holds(json.loads(result.to_json()), stored(folder / result.target / "result.json"))
        reference, _, target = result.tensors(result.sites[-1])
        torch.testing.assert_close(target.float(), reference, rtol=0.02, atol=0)


def test_a_tensor_dump_is_laid_out_as_the_stored_one(tmp_path):
    def contents(path):
        with safe_open(path, "pt") as file:
            return file.metadata(), {key: file.get_tensor(key).tolist() for key in file.keys()}  # noqa: SIM118

    dump = {"enabled": True, "tensors": ["activation"], "high_precision_tensor": True}
    section = {"enabled": True, "layers": {"layer_name_regex_pattern": ".*"}, "DumpTensors": dump}
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    with numgap.watch(model, {"dumps": section}, log_dir=tmp_path) as watcher:
        model(torch.tensor([[1.0, 2.0]])).sum().backward()
        watcher.step()
    name = "0_activation.safetensors"
    written = tmp_path / "tensor_dumps" / "rank_0" / "iter_000000" / name
    assert contents(written) == contents(STORED / "dump-format-1" / name)


def test_the_samples_are_small_and_hold_no_absolute_path():
    files = {path: path.read_bytes() for path in STORED.rglob("*") if path.is_file()}
    assert 0 < max(map(len, files.values())) < 100_000
    assert [path for path, content in files.items() if re.search(rb'[" ]/\w+/\w', content)] == []
