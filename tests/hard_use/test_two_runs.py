"""One run is held at a moment while another runs, in the same cache and the same folders."""

import json
import os
from signal import SIGCONT, SIGSTOP

import pytest
from hard_use.processes import until, waits_for_a_lock

import numgap


def overlapping(computer, first, second, moment):
    held = computer.start(first, at=moment, signal=SIGSTOP)
    until(held.is_stopped)
    other = computer.start(second)
    until(lambda: other.has_ended() or waits_for_a_lock(other.pid))
    os.kill(held.pid, SIGCONT)
    return held.wait().document, other.wait().document


def test_both_build_the_same_model(computer):
    command = "compare new.py --target onnxruntime --json"
    first, second = overlapping(computer, command, command, "rename build-")
    assert first == second and first["verdict"] == "match" and not first["cached"]
    assert computer.run(command).document == first | {"cached": True}
    assert len(list(computer.cache.iterdir())) == 1 and computer.litter() == []


@pytest.mark.parametrize("moment", ["rename result.json", "remove tensors-", "rename report.html"])
def test_the_later_comparison_owns_the_whole_folder(computer, moment):
    first, second = (f"compare {name}.py --target fp16 --out out --json" for name in ("old", "new"))
    assert computer.run(first).status == 0
    overlapping(computer, first, second, moment)
    stored, files = numgap.load(computer.out), computer.results()
    assert stored.model == "new.py" and stored.tensors(stored.sites[-1]).target.shape == (2, 4)
    assert b"new.py" in files["report.html"] and b"old.py" not in files["report.html"]
    assert len(files) == 3 and computer.litter() == []


def test_two_repairs_do_not_mix_their_files(computer):
    first, second = (
        f"fix old.py --target {name} --min-snr 20 --out out --json" for name in ("bf16", "fp16")
    )
    overlapping(computer, first, second, "rename fix.json")
    files = computer.results()
    assert json.loads(files["fix.json"])["target"] == "fp16" and b"fp16" in files["recipe.yaml"]
    assert computer.litter() == []
