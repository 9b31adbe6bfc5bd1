"""Writes really fail: beyond the process's limit for a file's size, or on /dev/full."""

import resource

import pytest
import torch
from closed_back_ends import Stored

import numgap

KB = 1024


def refusal(run):
    assert run.status == 2 and "Traceback" not in run.stderr, run.stderr
    assert "Free some space" in run.stderr
    return run.stderr


@pytest.mark.parametrize(
    ("target", "width", "rows", "message"),
    [
        pytest.param("onnxruntime", 256, 1, "set TMPDIR", id="the build"),
        pytest.param("onnxruntime", 4, 10_000, "set TMPDIR", id="the inputs"),
        pytest.param("onnxruntime", 4, 4_000, "set TMPDIR", id="the runtime's probed outputs"),
        pytest.param("fp16", 4, 10_000, "write to out", id="the tensors"),
    ],
)
def test_the_earlier_run_stays_and_the_cause_is_named(computer, target, width, rows, message):
    assert computer.run("compare old.py --target fp16 --out out").status == 0
    earlier = computer.results()
    computer.model("new.py", width=width, rows=rows)
    command = f"compare new.py --target {target} --out out --json"
    assert message in refusal(computer.run(command, largest_file=100 * KB))
    assert computer.results() == earlier and computer.litter() == []
    assert computer.run(command).document["unmatched"] == []


def test_a_report_that_does_not_fit_leaves_the_earlier_one(computer):
    assert computer.run("compare old.py --target fp16 --out out").status == 0
    earlier = computer.results()
    assert "report.html" in refusal(computer.run("report out", largest_file=20 * KB))
    assert computer.results() == earlier and computer.litter() == []


def test_a_result_that_cannot_be_printed_is_no_finding(computer):
    run = computer.run("compare old.py --target fp16 --json", stdout="/dev/full")
    assert "No space left on device" in refusal(run)


@pytest.mark.parametrize("full_from", [1, 2], ids=["the plain build", "the probed build"])
def test_no_space_left_is_not_blamed_on_the_target(full_from, computer):
    class Filling(Stored):
        builds = 0

        def compile(self, exported, folder):
            self.builds += 1
            if self.builds >= full_from:
                (folder / "program.pt2").symlink_to("/dev/full")
                (folder / "program.pt2").write_bytes(b"weights")
            super().compile(exported, folder)

    with pytest.raises(numgap.InputError, match=r"No space left on device.*set TMPDIR"):
        numgap.compare(computer.folder / "old.py", target=Filling, cache=False)


def test_executorchs_child_tells_a_full_disk_from_a_program_that_fails(tmp_path):
    from numgap.storage.full_disk import NoRoom
    from numgap.storage.scratch import scratch_folder
    from numgap.targets.child import Child
    from numgap.targets.executorch.probing.observe import request_for

    x = torch.ones(1, 100 * KB)
    numgap.probe(torch.nn.Tanh(), x, target="portable", out=tmp_path)
    child = Child("numgap.targets.executorch.runner")
    with pytest.raises(NoRoom), scratch_folder() as folder:
        resource.prlimit(child.start().pid, resource.RLIMIT_FSIZE, (100 * KB, 100 * KB))
        request = request_for(tmp_path / "plain.pte", [[x]]) | {"outputs": str(folder / "outputs")}
        child.request(request, 300)
