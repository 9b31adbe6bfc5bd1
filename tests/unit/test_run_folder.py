import json
import math
import shutil
import weakref

import pytest
import torch
from safetensors.torch import load_file
from support import ROOT, holds
from torch.utils._python_dispatch import TorchDispatchMode

import numgap
from numgap.results.comparison import SiteTensors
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


def test_tensors_of_any_layout_come_back_and_shared_ones_are_stored_once(tmp_path):
    base = torch.arange(24.0).reshape(2, 3, 4)
    odd = [base.mT, base[:, 1], base[0, 0, 1:2].expand(5), base[0, :1, 0], base[0, 0, 3], base[:0]]
    odd += [base > 3, base.bfloat16(), base.double(), base.char()[0, 0, :3], (base * 1j).conj()]
    result = numgap.load(FORMAT_1)
    result._tensors = {("addmm", n): SiteTensors(base, base, each) for n, each in enumerate(odd)}
    run_folder.save(result, tmp_path)
    stored = numgap.load(tmp_path)
    torch.testing.assert_close(dict(stored._tensors), result._tensors, rtol=0, atol=0)
    assert len(load_file(next(tmp_path.glob("*.safetensors")))) == 1 + len(odd)


def test_saving_copies_one_tensor_at_a_time(tmp_path):
    copies, most = weakref.WeakSet(), 0

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            nonlocal most
            made = func(*args, **(kwargs or {}))
            if func is torch.ops.aten.clone.default:
                copies.add(made.untyped_storage())
                most = max(most, len(copies))
            return made

    result = numgap.load(FORMAT_1)
    result._tensors = {("addmm", n): SiteTensors(*torch.ones(3, 4, 4).mT) for n in range(4)}
    with Counting():
        run_folder.save(result, tmp_path)
    assert most == 1


def test_a_foreign_result_file_is_not_replaced(tmp_path):
    (tmp_path / "result.json").write_text('{"accuracy": 0.9}')
    with pytest.raises(numgap.InputError, match="will not be replaced"):
        numgap.compare(torch.nn.Tanh(), torch.ones(1), target="portable", out=tmp_path)
    assert (tmp_path / "result.json").read_text() == '{"accuracy": 0.9}'


def test_a_failed_save_leaves_the_earlier_run(run, monkeypatch):
    def fill_the_disk(path, tensors, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    before = sorted(run.iterdir())
    monkeypatch.setattr(run_folder, "_write_safetensors", fill_the_disk)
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
