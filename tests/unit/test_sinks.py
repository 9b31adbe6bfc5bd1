"""The sinks, read back with TensorBoard and set beside nvdlfw_inspect's own logger."""

import math
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from numgap import InputError
from numgap.results.training.rows import Row
from numgap.training.sinks import open_sinks

POOLED = Row(3, "fc", "weight", "std", 0.5)
MIXED = [POOLED, *(Row(3, "fc", "weight", "share", rank + 1.0, rank) for rank in (0, 1))]
BINS = [Row(3, "fc", "weight", f"exponent_histogram[{e}]", n) for e, n in ((-3, 5.0), (-1, 2.0))]


def log_to(choices, folder, *steps, rank=0, is_leader=True):
    for sink in open_sinks(choices, folder, rank, is_leader):
        for rows in steps:
            sink.write(rows)
        sink.close()


def text_file(folder, rank=0):
    return folder / "nvdlfw_inspect_statistics_logs" / f"nvdlfw_inspect_globalrank-{rank}.log"


def events(folder):
    return EventAccumulator(str(folder)).Reload()


def scalars(folder):
    read = events(folder)
    return {tag: [(e.step, e.value) for e in read.Scalars(tag)] for tag in read.Tags()["scalars"]}


def test_the_text_file_is_that_of_nvdlfw_inspect(tmp_path):
    values = (0.123456, -1e-9, 1e12, math.nan, -math.inf)
    rows = [Row(40**n, "model.fc1", "activation", "underflows%", v) for n, v in enumerate(values)]
    # Its loggers are global, so it gets a process of its own.
    script = (
        "import sys; from math import inf, nan; from nvdlfw_inspect import logging\n"
        "logging.initialize_logger(sys.argv[1]); log = logging.make_default_statistics_logger()\n"
        f"for row in {[(row.metric, row.value, row.step) for row in rows]}: log.log_scalar(*row)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "theirs"], check=True)
    log_to(["text"], tmp_path / "ours", rows)
    clock = rb"(?m)^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3}"
    ours, theirs = (
        re.subn(clock, b"", text_file(tmp_path / name).read_bytes()) for name in ("ours", "theirs")
    )
    assert ours == theirs and ours[1] == len(rows)


def test_text_is_per_rank_and_appends_after_a_torn_line(tmp_path):
    log_to(["text", "text"], tmp_path, MIXED, rank=1, is_leader=False)
    with text_file(tmp_path, 1).open("a") as file:
        file.write("torn")
    log_to(["text"], tmp_path, [POOLED], rank=1, is_leader=False)
    ends = [line.split()[-1] for line in text_file(tmp_path, 1).read_text().splitlines()]
    assert ends == ["value=0.5000", "value=2.0000", "torn", "value=0.5000"]


def test_names_cannot_forge_lines(tmp_path):
    log_to(["text"], tmp_path, [Row(0, "a\nb\r\u2028", "\t\x1b", "\ud800é", 1.0)])
    [line] = text_file(tmp_path).read_text("utf-8").splitlines()
    assert r" - INFO - a\nb\r\u2028_\t\x1b_\ud800é " in line


def test_tensorboard_gets_scalars_and_one_histogram_from_the_leader(tmp_path):
    log_to(["tensorboard"], tmp_path, MIXED, rank=1, is_leader=False)
    assert list(tmp_path.iterdir()) == []
    log_to(["tensorboard"], tmp_path, [], MIXED + BINS)
    assert scalars(tmp_path / "tensorboard") == {
        "fc_weight_std": [(3, 0.5)],
        "fc_weight_share/rank0": [(3, 1)],
        "fc_weight_share/rank1": [(3, 2)],
    }
    [event] = events(tmp_path / "tensorboard").Histograms("fc_weight_exponent_histogram")
    histogram = event.histogram_value
    assert (event.step, histogram.num, histogram.bucket) == (3, 7, [5, 0, 2])
    assert histogram.bucket_limit == [-2.5, -1.5, -0.5]
    log_to(["tensorboard"], tmp_path, [POOLED], rank=4)
    assert list(scalars(tmp_path / "tensorboard" / "rank4")) == ["fc_weight_std"]


def test_tensorboard_drops_the_steps_that_a_resumed_run_repeats(tmp_path):
    for order, (steps, value) in enumerate(((range(4), 1.0), ([2], 2.0))):
        log_to(["tensorboard"], tmp_path, *([Row(step, "", "t", "s", value)] for step in steps))
        # It reads files in the order of their names, which tell time only to the second.
        [new] = (tmp_path / "tensorboard").glob("events.*")
        new.rename(new.with_name(f"{order}.tfevents"))
    assert scalars(tmp_path / "tensorboard") == {"t_s": [(0, 1), (1, 1), (2, 2)]}


def test_a_users_writer_is_flushed_and_left_open(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        log_to([writer], None, MIXED, rank=1, is_leader=False)
        assert scalars(tmp_path) == {"fc_weight_std": [(3, 0.5)], "fc_weight_share": [(3, 2)]}
        assert writer.file_writer is not None


@pytest.mark.parametrize("method", ["add_scalar", "log_scalar"])
def test_a_plain_logger_gets_every_value_of_its_rank(method):
    calls = []
    logger = SimpleNamespace(**{method: lambda *call: calls.append(call)})
    log_to([logger], None, MIXED + BINS[:1])
    assert calls == [
        ("fc_weight_std", 0.5, 3),
        ("fc_weight_share", 1, 3),
        ("fc_weight_exponent_histogram[-3]", 5, 3),
    ]


def test_a_function_gets_its_own_list_for_each_logged_step():
    calls = []
    log_to([list.clear, calls.append], None, list(MIXED), [], (POOLED,), is_leader=False)
    assert calls == [MIXED, [POOLED]]


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ("TensorBord", "Did you mean 'tensorboard'"),
        ("txt", "Did you mean 'text'"),
        (3, "no sink 3. A sink is"),
        (SummaryWriter, "Give an instance"),
    ],
)
def test_a_bad_choice_is_refused_before_any_file_is_made(tmp_path, choice, message):
    with pytest.raises(InputError, match=message):
        open_sinks(["text", choice], tmp_path, 0, True)
    assert list(tmp_path.iterdir()) == []


def test_every_rank_hears_what_a_sink_lacks(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="log_dir"):
        open_sinks(["tensorboard"], None, 1, False)
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Cannot write"):
        open_sinks(["text"], tmp_path / "file", 1, False)
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(InputError, match=r"pip install \"\.\[tensorboard\]\""):
        open_sinks(["tensorboard"], tmp_path, 1, False)
