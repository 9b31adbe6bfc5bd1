"""Where two logs part, and the commands `log` and `diff`."""

import json
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import ROOT, run_numgap

from numgap import InputError
from numgap.render.training_log import first_nan_text
from numgap.results.training.log import TrainingLog, load_log
from numgap.results.training.log_writer import LogWriter
from numgap.results.training.rows import Row
from numgap.training.logs.diff import diff_logs

STORED = ROOT / "tests" / "stored" / "log-format-1"
# In the order of execution, which is not that of the alphabet.
TENSORS = [("up", "activation"), ("up", "weight"), ("down", "output"), ("down", "wgrad")]


def log_of(rows):
    return TrainingLog(Path("stats.jsonl"), list(rows))


def planted(steps=range(6), since=None, place=0, factor=2.0):
    """From the tensor at `place` in step `since` on, everything is larger."""
    return log_of(
        Row(step, *names, "std", factor if since is not None and (step, i) >= (since, place) else 1)
        for step in steps
        for i, names in enumerate(TENSORS)
    )


def of_one_tensor(first, second, **options):
    rows = ([Row(0, "fc", "output", *item) for item in stats.items()] for stats in (first, second))
    return diff_logs(*map(log_of, rows), **options)


def stored(folder, log, simulated=()):
    writer = LogWriter(folder)
    writer.begin(0, list(simulated), {})
    writer.write(log.rows)
    writer.close(99)
    return folder


def where(difference):
    return difference.step, difference.layer, difference.tensor


def test_the_first_tensor_in_execution_order_is_named_and_then_the_next():
    diff = diff_logs(planted(), planted(since=3, place=2))
    assert where(diff.parting) == (3, "down", "output") and diff.first_inexact == diff.parting
    assert (diff.parting.first, diff.parting.second, diff.parting.gap) == (1, 2, 0.5)
    following = [(3, "down", "wgrad"), (4, "up", "activation"), (4, "up", "weight")]
    assert [where(difference) for difference in diff.following] == following
    assert (diff.last_agreeing_step, diff.explanation) == (2, "They still agreed at step 2.")


def test_a_difference_within_tolerance_is_still_located():
    diff = diff_logs(planted(), planted(since=2, place=1, factor=1 + 1e-12))
    assert (diff.parting, diff.last_agreeing_step) == (None, 5)
    assert where(diff.first_inexact) == (2, "up", "weight")
    assert diff_logs(planted(), planted(since=2, factor=1 + 1e-12), rtol=0).parting.step == 2
    assert diff_logs(planted(), planted()).first_inexact is None


def test_sparse_logs_say_what_they_cannot_know():
    diff = diff_logs(planted(range(0, 30, 5)), planted(range(0, 30, 10), since=13))
    assert (diff.parting.step, diff.last_agreeing_step) == (20, 10)
    assert "may have parted at any of those" in diff.explanation
    assert (diff.first.unmatched_steps, diff.second.unmatched_steps) == ([5, 15, 25], [])


def test_a_weight_points_to_an_earlier_update_unless_only_its_cast_differs():
    assert (
        "update of an earlier step" in diff_logs(planted(), planted(since=3, place=1)).explanation
    )
    assert "different weights" in diff_logs(planted(), planted(since=0, place=1)).explanation
    casts = (log_of([Row(3, "fc", "weight", "mxfp8_mse", value)]) for value in (1, 2))
    assert "update" not in diff_logs(*casts).explanation


@pytest.mark.parametrize(
    ("first", "second", "stat"),
    [
        ({"mean": 1e-9, "std": 1}, {"mean": -3e-9, "std": 1}, None),
        ({"min": 1e-9, "cur_amax": 1}, {"min": 0, "cur_amax": 1}, None),
        ({"mean": 1e-9, "max": 1}, {"mean": 0, "max": 1}, None),
        ({"mean": 0, "std": 1, "max": 900}, {"mean": 0.01, "std": 1, "max": 900}, "mean"),
        ({"mean": 1e-9, "std": 1e-8}, {"mean": -3e-9, "std": 1e-8}, "mean"),
        ({"std": 1e-8, "mean": 1}, {"std": 3e-8, "mean": 1}, None),
        ({"mean": 0, "std": math.inf}, {"mean": 5, "std": math.inf}, "mean"),
        ({"std": math.nan, "max": math.inf}, {"std": math.nan, "max": math.inf}, None),
        ({"std": math.nan}, {"std": 1}, "std"),
        ({"max": math.inf}, {"max": -math.inf}, "max"),
        ({"min": 0.0}, {"min": -0.0}, None),
        ({"nan_count": 0, "std": 1e9}, {"nan_count": 1, "std": 1e9}, "nan_count"),
        ({"underflows%": 0.001}, {"underflows%": 0.002}, None),
        ({"underflows%": 1}, {"underflows%": 2}, "underflows%"),
        ({"dynamic_range": 20, "std": 1}, {"dynamic_range": 23, "std": 1}, None),
        ({"dynamic_range": 20}, {"dynamic_range": 23}, "dynamic_range"),
        ({"h[0]": 1e6, "h[-9]": 1}, {"h[0]": 1e6, "h[-9]": 4, "h[-8]": 2}, None),
        ({"h[0]": 9, "h[1]": 1}, {"h[0]": 10}, None),
        ({"h[0]": 500}, {"h[0]": 500, "h[7]": 500}, "h[7]"),
    ],
    ids=str,
)
def test_each_statistic_is_judged_on_its_own_scale(first, second, stat):
    for diff in (of_one_tensor(first, second), of_one_tensor(second, first)):
        assert (diff.parting and diff.parting.stat) == stat
        assert diff.first.unmatched_rows == diff.second.unmatched_rows == 0


def test_a_doubtful_verdict_says_so():
    assert "mere rounding" in of_one_tensor({"mean": 1e-9}, {"mean": 3e-9}).notes[0]
    jumped = of_one_tensor({"dynamic_range": 20, "std": 1}, {"dynamic_range": 23, "std": 1})
    assert "does not count" in jumped.notes[0]
    grouped = replace(planted(), other_groups=[Path("stats.rank2.jsonl")])
    assert "one reduction group" in diff_logs(planted(), grouped).notes[0]


def test_rounding_noise_in_real_tensors_does_not_part_them():
    def log(dtype):
        x = torch.nn.functional.layer_norm(inputs.to(dtype) @ weight.to(dtype), [64])
        stats = {"mean": x.mean(), "std": x.std(), "min": x.min(), "l2_norm": x.norm()}
        stats["dynamic_range"] = (x.abs().max() / x.abs().min()).log2()
        return {name: value.item() for name, value in stats.items()}

    inputs, weight = torch.randn(512, 64), torch.randn(64, 64)
    diff = of_one_tensor(log(torch.float32), log(torch.float64))
    assert diff.parting is None and diff.first_inexact.stat == "mean"


def test_what_one_run_lacks_is_reported_and_not_compared():
    extra = [Row(5, "head", "output", stat, 9.0) for stat in ("max", "h[0]", "h[1]")]
    diff = diff_logs(planted(range(4)), log_of(planted().rows + extra))
    assert (diff.parting, diff.compared_steps, diff.compared_rows) == (None, 4, 16)
    assert (diff.second.unmatched_steps, diff.second.unmatched_rows) == ([4, 5], 11)
    assert diff.second.unmatched_series == ["head_output_max", "head_output_h"]


def test_ranks_and_repeats_are_paired_like_with_like():
    rows = [Row(0, "fc", "t", "s", value, rank) for value, rank in ((1, 0), (2, 0), (3, 1))]
    assert diff_logs(log_of(rows), log_of([rows[2], *rows[:2]])).first_inexact is None
    assert diff_logs(log_of(rows), log_of([*rows[:2], replace(rows[2], value=4)])).parting.rank == 1


@pytest.mark.parametrize(
    ("other", "rtol", "message"),
    [
        (planted([7]), 0, "no step in common"),
        (log_of([Row(0, "model.up", "weight", "std", 1)]), 0, "no statistic in common"),
        (log_of([]), 0, "no rows"),
        (planted(), math.nan, "tolerance"),
        (planted(), -1, "tolerance"),
    ],
)
def test_what_cannot_be_compared_is_refused(other, rtol, message):
    with pytest.raises(InputError, match=message):
        diff_logs(planted(), other, rtol=rtol)


def strict(done):
    return json.loads(done.stdout, parse_constant=pytest.fail)


def test_the_command_log_shows_the_report_and_exits_with_1():
    done = run_numgap("log", STORED)
    assert done.returncode == 1
    assert done.stdout.startswith("FIRST NAN   at step 3, in the forward pass (simulated)")
    assert "model.py:12" in done.stdout and "Largest (simulated)" in done.stdout
    assert "cur_amax is a tensor's largest magnitude." in done.stdout
    assert "dgrad is" not in done.stdout
    document = strict(run_numgap("log", STORED, "--json"))
    assert " ".join(document) == (
        "format path first_step last_step logged_steps layers rows nonfinite_rows stats simulated "
        "other_groups first_nan superseded_nan_steps largest growing events coverage earlier_runs"
    )
    [grown] = document["growing"]
    assert (grown["tensor"], grown["growth"], grown["peak_step"]) == ("output", 9000 / 12.5, 2)


def test_the_command_diff_exits_with_1_if_the_runs_part(tmp_path):
    first = stored(tmp_path / "a", planted())
    second = stored(tmp_path / "b", planted(since=3, place=2), ["the recipe nvfp4"])
    done = run_numgap("diff", first, second)
    assert done.returncode == 1 and "simulated: the recipe nvfp4" in done.stdout
    assert done.stdout.startswith("PARTED   at step 3, in down output std (simulated)")
    done = run_numgap("diff", first, second, "--rtol", 0.6)
    assert (done.returncode, done.stdout.split()[0]) == (0, "AGREE")
    broken = stored(tmp_path / "c", planted(since=1, factor=math.nan))
    document = strict(run_numgap("diff", first, broken, "--json"))
    assert " ".join(document) == (
        "format rtol parting following last_agreeing_step first_inexact explanation notes "
        "compared_steps compared_rows first second"
    )
    assert (document["format"], document["parting"]["second"]) == (1, "NaN")


def test_bad_input_exits_with_2_and_an_empty_log_with_0(tmp_path):
    for arguments in (["log", tmp_path], ["diff", STORED, tmp_path / "absent"]):
        done = run_numgap(*arguments, "--json")
        assert done.returncode == strict(done)["error"]["status"] == 2
    done = run_numgap("log", stored(tmp_path, log_of([])))
    assert done.returncode == 0 and "none logged" in done.stdout


def test_the_commands_do_not_import_torch():
    for arguments in (["log", STORED], ["diff", STORED, STORED]):
        command = [sys.executable, "-X", "importtime", "-m", "numgap", *arguments]
        imports = subprocess.run(command, capture_output=True, text=True).stderr
        assert "numgap.render.training_log" in imports and " torch" not in imports


def test_names_stay_text(tmp_path):
    name = "[bold]:smile:\x1b[2J\n"
    shown = r"[bold]:smile:\x1b[2J\n"
    a, b = (log_of([Row(0, name, name, "std", v), Row(0, name, name, name, v)]) for v in (1, 2))
    a, b = stored(tmp_path / "a", a), stored(tmp_path / "b", b)
    report = replace(load_log(STORED).first_nan, layer=name, history=load_log(a).rows)
    for text in (run_numgap("log", a).stdout, run_numgap("diff", a, b).stdout):
        assert shown in text and "\x1b" not in text
    assert first_nan_text(report).count(shown) == 3


def test_the_report_is_plain_text_with_its_history(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    text = first_nan_text(load_log(STORED).first_nan)
    assert "\x1b" not in text
    assert [line.split() for line in text.splitlines()[-2:]] == [
        ["output", "2", "9000", "1125"],
        ["output", "3", "inf", "nan"],
    ]


def test_a_long_history_is_cut_to_what_matters():
    stats = [*"abcdefgh", "cur_amax", "h[0]"]
    tensors = ("output", "weight")
    history = [Row(i, "mlp.up", t, stat, 1) for i in range(20) for t in tensors for stat in stats]
    text = first_nan_text(replace(load_log(STORED).first_nan, history=history))
    header, *lines = (line.split() for line in text.split("\n\n")[-1].splitlines())
    assert header == ["tensor", "step", "cur_amax", *"abcde"]
    assert [line[0] for line in lines] == ["weight"] * 2 + ["output"] * 6
