"""What `--out` holds after a run that fails, or that has other targets than the last one."""

import json

import pytest
import torch
from closed_back_ends import Fusing, Stored
from support import Composed

import numgap
from numgap.results.stored.any_folder import open_stored
from numgap.storage.output_folder import OutputFolder
from numgap.testing import assert_matches

X = (torch.linspace(0.5, 2, 256).reshape(8, 32),)


def shifted(by):
    return Composed(lambda m, x: x.tanh() * 3 + by - by)


class Refusing(Stored):
    name = "fusing"

    def compile(self, exported, folder):
        raise RuntimeError("no such operator")


def files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


@pytest.mark.parametrize("spelling", ["accepted", "absent/../accepted", "link"])
@pytest.mark.parametrize("target", ["fp16", ["fp16", "bf16"]])
def test_a_failing_run_never_replaces_its_baseline(tmp_path, spelling, target):
    accepted = tmp_path / "accepted"
    numgap.compare(shifted(0.5), X, target=target, out=accepted)
    (tmp_path / "link").symlink_to(accepted)
    before, folders = files(accepted), {"baseline": accepted, "out": tmp_path / spelling}
    for _ in range(2):
        assert not numgap.compare(shifted(60.0), X, target=target, **folders).passes()
    assert before.items() < files(accepted).items()
    assert not open_stored(accepted / "rejected").result.passes()

    assert numgap.compare(shifted(0.5), X, target=target, **folders).passes()
    assert not (accepted / "rejected").exists() and files(accepted) != before


@pytest.mark.parametrize("out", [".", "fp16", "bf16"])
def test_one_failing_target_neither_replaces_nor_hides_a_baseline_of_several(tmp_path, out):
    numgap.compare(shifted(0.5), X, target=["fp16", "bf16"], out=tmp_path)
    before, folders = files(tmp_path), {"baseline": tmp_path, "out": tmp_path / out}
    for _ in range(2):
        assert not numgap.compare(shifted(60.0), X, target="fp16", **folders).passes()
    assert before.items() < files(tmp_path).items()


def test_one_passing_target_replaces_only_its_own_baseline(tmp_path):
    numgap.compare(shifted(0.5), X, target=["fp16", "bf16"], out=tmp_path)
    other = files(tmp_path / "bf16")
    numgap.compare(shifted(0.5), X, target="fp16", baseline=tmp_path, out=tmp_path)
    assert numgap.load(tmp_path / "fp16").baseline.holds and files(tmp_path / "bf16") == other
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bf16", "fp16"]


def test_a_run_below_its_bar_or_without_a_result_keeps_the_baseline(tmp_path):
    numgap.compare(torch.nn.Tanh(), X, target=["fp16", Fusing], out=tmp_path)
    before, folders = files(tmp_path), {"baseline": tmp_path, "out": tmp_path}
    with pytest.raises(AssertionError, match="min-snr 99"):
        assert_matches(torch.nn.Tanh(), X, target="fp16", min_snr=99, **folders)
    assert numgap.compare(torch.nn.Tanh(), X, target=["fp16", Refusing], **folders).failures
    assert before.items() < files(tmp_path).items()
    with pytest.raises(numgap.TargetError):
        numgap.compare(torch.nn.Tanh(), X, target=Refusing, **folders)
    assert files(tmp_path) == before


def test_a_target_that_fails_or_is_no_longer_listed_leaves_nothing(tmp_path):
    model = torch.nn.Tanh()
    numgap.compare(model, X, target="fp16", out=tmp_path)
    numgap.compare(model, X, target=["fp16", "bf16", Fusing], out=tmp_path)
    numgap.compare(model, X, target="bf16", out=tmp_path / "mine")
    (tmp_path / "bf16" / "notes.txt").write_text("mine")
    mine = {"bf16/notes.txt", *(f"mine/{name}" for name in files(tmp_path / "mine"))}

    numgap.compare(model, X, target=["fp16", Refusing], out=tmp_path)
    assert {name.partition("/")[0] for name in files(tmp_path).keys() - mine} == {
        "fp16",
        "report.html",
    }
    shown = open_stored(tmp_path).result
    assert repr(shown) == "<SideBySide fp16: precision, fusing: failed>"

    numgap.compare(model, X, target="bf16", out=tmp_path)
    assert not (tmp_path / "fp16").exists()
    with pytest.raises(numgap.InputError, match="absent"):
        numgap.compare("absent.py", target="fp16", out=tmp_path)
    assert numgap.load(tmp_path).target == "bf16"
    with pytest.raises(numgap.TargetError):
        numgap.compare(model, X, target=Refusing, out=tmp_path)
    assert files(tmp_path).keys() == mine


def test_a_folder_that_a_run_of_its_own_wrote_is_not_taken_for_a_targets(tmp_path):
    numgap.compare(torch.nn.Tanh(), X, target="bf16", out=tmp_path / "bf16")
    numgap.compare(torch.nn.Tanh(), X, target=["fp16"], out=tmp_path)
    assert numgap.load(tmp_path / "bf16").passes()
    assert open_stored(tmp_path).labels == ("fp16",)


def test_a_repair_that_cannot_build_leaves_no_earlier_recipe_or_page(tmp_path):
    numgap.fix(torch.nn.Tanh(), X, target="fp16", min_snr=20, out=tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(numgap.TargetError):
        numgap.fix(torch.nn.Tanh(), X, target=Refusing, out=tmp_path)
    assert list(files(tmp_path)) == ["notes.txt"]


def test_a_model_without_a_fault_leaves_no_earlier_reproducer(tmp_path):
    OutputFolder(tmp_path, "repro").write(json.dumps({"status": "reproduced"}), {"repro.py": b"1"})
    assert numgap.repro(torch.nn.Tanh(), X, target="fp16", out=tmp_path).status == "no_fault"
    assert files(tmp_path) == {}
