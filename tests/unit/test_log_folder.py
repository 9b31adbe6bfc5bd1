"""The log folder: writing, resuming after a kill, refusing, and reading back."""

import codecs
import dataclasses
import errno
import json
import math
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT

from numgap import InputError
from numgap.results.source.provenance import SourceLine
from numgap.results.training.log import load_log
from numgap.results.training.log_writer import LogWriter
from numgap.results.training.rows import FirstNan, Row

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX calls")
PRELUDE = """
import os, sys
from pathlib import Path
from numgap.results.training.log_writer import LogWriter
from numgap.results.training.rows import Row
writer = LogWriter(Path(sys.argv[1]))
writer.begin(0, [], {})
"""


def rows_at(step, value=1.0):
    return [Row(step, "fc", "weight", "std", value), Row(step, "fc", "wgrad", "std", value / 2)]


def report_at(step, direction="forward"):
    source, history = SourceLine("model.py", 3), rows_at(step, math.inf)
    where = step, "fc", "output", direction, "layer"
    return FirstNan(*where, "inf", "float16", source, "It overflows.", history=history)


def run(folder, start, steps, value=1.0, simulated=(), rank=0, report=None):
    writer = LogWriter(folder, rank)
    writer.begin(start, list(simulated), {"torch": "2"})
    for step in steps:
        writer.write(rows_at(step, value))
    if report:
        writer.write_first_nan(report)
    writer.close(max(steps, default=start - 1) + 1)


def next_step(folder):
    writer = LogWriter(folder)
    writer.close(writer.next_step)
    return writer.next_step


def as_if_killed(folder):
    manifest = json.loads((folder / "watch.json").read_text())
    (folder / "watch.json").write_text(json.dumps(manifest | {"next_step": None}))


def weights(source):
    return load_log(source).series("fc", "weight", "std")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_lines_are_strict_json_with_exactly_these_keys(tmp_path):
    writer = LogWriter(tmp_path / "new" / "logs")
    assert writer.next_step == 0
    writer.begin(0, [], {})
    writer.write([Row(0, "", "t", "s", value) for value in (0.1, math.nan, math.inf, -math.inf)])
    writer.write([Row(1, "a", "t", "s", 2, rank=0)])
    lines = (tmp_path / "new" / "logs" / "stats.jsonl").read_text().splitlines()
    writer.close(2)
    *pooled, own = (json.loads(line, parse_constant=pytest.fail) for line in lines)
    assert [row["value"] for row in pooled] == [0.1, "NaN", "Infinity", "-Infinity"]
    assert {tuple(row) for row in pooled} == {("step", "layer", "tensor", "stat", "value")}
    assert own == {"step": 1, "layer": "a", "tensor": "t", "stat": "s", "value": 2, "rank": 0}


names = st.text(st.characters(), max_size=8)


@given(st.lists(st.builds(Row, st.just(3), names, names, names, st.floats()), max_size=5))
def test_any_rows_come_back_exactly(tmp_path_factory, rows):
    folder = tmp_path_factory.mktemp("log")
    writer = LogWriter(folder)
    writer.begin(0, [], {})
    writer.write(rows + rows)
    writer.close(4)
    assert repr(load_log(folder).rows) == repr(rows + rows)


def test_a_live_writer_holds_the_folder_and_a_killed_one_leaves_its_rows(tmp_path):
    script = PRELUDE + "writer.write([Row(7, 'fc', 'weight', 'std', 1.0)]); print(); input()"
    command = [sys.executable, "-u", "-c", script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        before = contents(tmp_path)
        with pytest.raises(InputError, match="Another process"):
            LogWriter(tmp_path)
        assert contents(tmp_path) == before and weights(tmp_path) == {7: 1}
        child.kill()
    assert next_step(tmp_path) == 8


@posix_only
def test_a_forked_worker_does_not_keep_a_dead_writers_lock(tmp_path):
    script = PRELUDE + "if os.fork() == 0: os.write(1, b'!'); sys.stdin.read()\nos._exit(0)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], **pipes) as child:
        # The worker lets go of the lock as it starts.
        assert child.stdout.read(1) == b"!" and child.wait() == 0
        assert next_step(tmp_path) == 0


@posix_only
@pytest.mark.parametrize("has_locks", [True, False])
def test_one_process_gets_one_writer_for_each_group(tmp_path, monkeypatch, has_locks):
    def unsupported(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    if not has_locks:
        monkeypatch.setattr("fcntl.flock", unsupported)
    writer = LogWriter(tmp_path)
    with pytest.raises(InputError, match="this process"):
        LogWriter(tmp_path)
    run(tmp_path, 0, [0], rank=2)
    writer.close(0)
    run(tmp_path, 0, [0])


@posix_only
def test_a_full_disk_is_named_and_leaves_no_half_step(tmp_path):
    script = PRELUDE + (
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))\n"
        "writer.write([Row(0, 'fc', 'weight', 'std', 1.0)])\n"
        "writer.write([Row(1, 'fc', 'weight', 'std', 1.0)] * 99)"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert "InputError: Cannot write the log" in done.stderr and "Free some space" in done.stderr
    assert weights(tmp_path) == {0: 1}


def test_the_count_goes_on_after_the_last_known_step(tmp_path):
    writer = LogWriter(tmp_path)
    writer.begin(0, [], {})
    writer.write(rows_at(10))
    writer.close(17)
    assert next_step(tmp_path) == 17
    as_if_killed(tmp_path)
    assert next_step(tmp_path) == 11
    run(tmp_path, 4, [])
    as_if_killed(tmp_path)
    assert next_step(tmp_path) == 4
    (tmp_path / "stats.jsonl").unlink()
    assert next_step(tmp_path) == 0


def test_resuming_reads_only_the_ends_of_a_long_log(tmp_path):
    run(tmp_path, 0, [0])
    line = (tmp_path / "stats.jsonl").read_bytes()
    (tmp_path / "watch.json").unlink()
    last = line.replace(b'"step": 0', b'"step": 9')
    (tmp_path / "stats.jsonl").write_bytes(line + b"never read\n" + last * 20_000)
    assert next_step(tmp_path) == 10


@pytest.mark.parametrize("zeros", [b"", b"\0" * 9])
def test_a_kill_at_any_byte_leaves_a_log_that_reads_and_resumes(tmp_path, zeros):
    run(tmp_path / "whole", 0, [0])
    as_if_killed(tmp_path / "whole")
    data = (tmp_path / "whole" / "stats.jsonl").read_bytes()
    for size in range(len(data) + 1):
        folder = shutil.copytree(tmp_path / "whole", tmp_path / str(size))
        (folder / "stats.jsonl").write_bytes(data[:size] + zeros)
        kept = rows_at(0)[: data[:size].count(b"\n" if zeros else b"}")]
        assert load_log(folder).rows == kept
        run(folder, next_step(folder), [1])
        assert load_log(folder).rows == kept + rows_at(1)


COPIES = {
    "as written": lambda data: data,
    "CRLF and a BOM": lambda data: codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n"),
    "no last newline": bytes.rstrip,
}


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("is_bare", [False, True])
def test_a_later_start_supersedes_from_its_first_step_on(tmp_path, copy, is_bare):
    run(tmp_path, 0, range(6), 1)
    run(tmp_path, 2, [2, 3], 2)
    run(tmp_path, 3, [3], 3)
    stats = tmp_path / "stats.jsonl"
    stats.write_bytes(COPIES[copy](stats.read_bytes()))
    if is_bare:
        (tmp_path / "watch.json").unlink()
    expected = [*rows_at(0), *rows_at(1), *rows_at(2, 2), *rows_at(3, 3)]
    renamed = shutil.copy(stats, tmp_path / "copy.jsonl")
    assert load_log(tmp_path).rows == load_log(stats).rows == load_log(renamed).rows == expected
    run(tmp_path, 1, [1], 4)
    assert weights(tmp_path) == {0: 1, 1: 4}


@pytest.mark.parametrize("copy", COPIES)
def test_a_start_supersedes_steps_that_it_did_not_log(tmp_path, copy):
    run(tmp_path, 0, [0, 10, 20], 1)
    run(tmp_path, 15, [30], 2)
    stats = tmp_path / "stats.jsonl"
    stats.write_bytes(COPIES[copy](stats.read_bytes()))
    assert weights(tmp_path) == {0: 1, 10: 1, 30: 2}


def test_what_was_simulated_is_known_while_its_steps_stand(tmp_path):
    run(tmp_path, 0, range(3), simulated=["the recipe mxfp8"])
    run(tmp_path, 2, [2])
    assert load_log(tmp_path).simulated == ["the recipe mxfp8"]
    run(tmp_path, 0, [0])
    assert load_log(tmp_path).simulated == []


def test_a_report_is_current_until_the_run_goes_over_its_step_again(tmp_path):
    run(tmp_path, 0, range(6), report=report_at(5))
    run(tmp_path, 6, [6], report=report_at(6))
    assert load_log(tmp_path).first_nan == report_at(5)
    run(tmp_path, 5, [5])
    log = load_log(tmp_path)
    assert (log.first_nan, log.superseded_nans) == (None, [report_at(5), report_at(6)])
    run(tmp_path, 6, [6, 7], report=report_at(7))
    assert load_log(tmp_path).first_nan == report_at(7)


def test_groups_keep_their_rows_apart_and_share_the_earliest_report(tmp_path):
    run(tmp_path, 0, [0], 1, report=report_at(0, "backward"))
    run(tmp_path, 0, [0], 2, rank=4, report=report_at(0))
    log = load_log(tmp_path)
    assert (log.first_nan, log.other_groups) == (report_at(0), [tmp_path / "stats.rank4.jsonl"])
    assert (weights(tmp_path), weights(log.other_groups[0])) == ({0: 1}, {0: 2})
    run(tmp_path, 0, [0])
    assert load_log(tmp_path).first_nan is None


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("stats.jsonl", '{"step": 1, "loss": 2.5}\n', "did not write"),
        ("stats.jsonl", '{"step": 1, "loss": 2.5}', "did not write"),
        ("stats.jsonl", "my notes", "did not write"),
        ("watch.json", '{"paths": ["src"]}', "not written by numgap"),
        ("watch.json", "{", "Cannot read"),
        ("watch.json", '{"kind": "numgap training log", "format": 2}', "Upgrade numgap"),
        ("watch.json", '{"kind": "numgap training log", "format": 1, "starts": [1]}', "damaged"),
        ("first_nan.json", "[]", "not written by numgap"),
    ],
)
def test_a_strangers_folder_is_refused_untouched(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        LogWriter(tmp_path)
    assert contents(tmp_path) == {name: content.encode()}
    with pytest.raises(InputError):
        load_log(tmp_path)


def test_a_place_that_is_no_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Name another log folder"):
        LogWriter(tmp_path / "file")
    for place in (tmp_path, tmp_path / "absent" / "logs"):
        with pytest.raises(InputError, match="Name a folder that"):
            load_log(place)


@pytest.mark.parametrize(
    "damage",
    [{"step": "1"}, {"step": True}, {"layer": 3}, {"value": None}, {"value": "1"}, {"rank": 0.5}],
    ids=str,
)
def test_damage_names_its_line(tmp_path, damage):
    run(tmp_path, 0, [0, 1])
    lines = (tmp_path / "stats.jsonl").read_text().splitlines()
    for line in (json.dumps(json.loads(lines[2]) | damage), lines[2][:20], "[]"):
        (tmp_path / "stats.jsonl").write_text("\n".join([*lines[:2], line, lines[3], ""]))
        with pytest.raises(InputError, match="Line 3 of"):
            load_log(tmp_path)


def test_an_unknown_series_gets_the_nearest_name(tmp_path):
    run(tmp_path, 0, [0])
    log = load_log(tmp_path)
    for asked, nearest in (
        (("fc1", "weight", "std"), "fc"),
        (("fc", "wgard", "std"), "wgrad"),
        (("fc", "wgrad", "stdev"), "std"),
    ):
        with pytest.raises(InputError, match=f"nearest is '{nearest}'"):
            log.series(*asked)


def test_values_of_single_ranks_are_not_mixed(tmp_path):
    run(tmp_path, 0, [0])
    log = load_log(tmp_path)
    assert list(log.to_dataframe()) == ["step", "layer", "tensor", "stat", "value"]
    own = [Row(0, "fc", "weight", "share", rank / 4, rank) for rank in (0, 1)]
    log = dataclasses.replace(log, rows=log.rows + own)
    assert log.series("fc", "weight", "share", rank=1) == {0: 0.25}
    with pytest.raises(InputError, match=r"rank=, from \[0, 1\]"):
        log.series("fc", "weight", "share")
    table = log.to_dataframe()
    assert table["value"].tolist() == [1, 0.5, 0, 0.25]
    assert table["rank"].dropna().tolist() == [0, 1]


def test_a_stored_log_of_format_1_opens_and_resumes(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "stored" / "log-format-1", tmp_path / "log")
    log = load_log(folder)
    assert (log.format, log.simulated, next_step(folder)) == (1, ["the recipe mxfp8"], 4)
    assert log.series("mlp.up", "output", "cur_amax") == {0: 12.5, 1: 310, 2: 9000, 3: math.inf}
    assert (log.first_nan.step, log.first_nan.source) == (3, SourceLine("model.py", 12))
    run(folder, 4, [4])
    assert repr(load_log(folder).rows) == repr(log.rows + rows_at(4))
