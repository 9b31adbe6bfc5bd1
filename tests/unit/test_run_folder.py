import json
import math
import shutil

import pytest
import torch
from support import ROOT, holds

import numgap
from numgap.results.stored import run_folder

FORMAT_1 = ROOT / "tests" / "stored" / "format-1"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "run")


def test_a_run_of_format_1_opens_whole():
    result = numgap.load(FORMAT_1)
    first = result.findings[0]
    assert (result.verdict, first.module, first.lines[0].line) == ("fault", "adapter", 14)
    assert result.stages[0].snr_db == math.inf
    _, expected, target = result.tensors(first)
    torch.testing.assert_close(target, expected * 10)
    stored = json.loads((FORMAT_1 / "result.json").read_text())
    del stored["kind"], stored["tensor_file"]
    assert holds(json.loads(result.to_json()), stored)


def test_saving_again_replaces_only_our_own_files(run):
    (run / "notes.txt").write_text("mine")
    run_folder.save(numgap.load(FORMAT_1), run)
    assert sorted(path.suffix for path in run.iterdir()) == [".json", ".safetensors", ".txt"]
    assert numgap.load(run).tensors("addmm").target.shape == (8, 32)


def test_a_foreign_result_file_is_not_replaced(tmp_path):
    (tmp_path / "result.json").write_text('{"accuracy": 0.9}')
    with pytest.raises(numgap.InputError, match="will not be replaced"):
        numgap.compare(torch.nn.Tanh(), torch.ones(1), target="portable", out=tmp_path)
    assert (tmp_path / "result.json").read_text() == '{"accuracy": 0.9}'


def test_a_failed_save_leaves_the_earlier_run(run, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    before = sorted(run.iterdir())
    monkeypatch.setattr("safetensors.torch.save_file", fill_the_disk)
    with pytest.raises(numgap.InputError, match="No space left"):
        run_folder.save(numgap.load(FORMAT_1), run)
    assert sorted(run.iterdir()) == before and numgap.load(run).verdict == "fault"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 99}, "Upgrade numgap"),
        ({"sites": [{}]}, "damaged"),
        ({"tensor_file": "../elsewhere"}, "damaged"),
        ({"tensor_file": f"tensors-{'0' * 32}.safetensors"}, "Copy the whole folder"),
    ],
)
def test_a_run_that_cannot_be_trusted_is_refused(run, change, message):
    document = json.loads((run / "result.json").read_text())
    (run / "result.json").write_text(json.dumps(document | change))
    with pytest.raises(numgap.InputError, match=message):
        numgap.load(run)


def test_asking_for_tensors_that_are_not_there():
    result = numgap.load(FORMAT_1)
    with pytest.raises(numgap.InputError, match="no site named"):
        result.tensors("nothing")
    with pytest.raises(numgap.InputError, match=r"samples \[0\], not for 3"):
        result.tensors("addmm", 3)
