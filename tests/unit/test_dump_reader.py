"""The column reader and the profile's arithmetic, on dumps that the tests write."""

import csv
import json

import numpy as np
import pytest
from dumps import dump, logged, schema, tensor, timed
from hypothesis import given
from hypothesis import strategies as st

import numgap
from numgap import InputError
from numgap.compat.executorch import Inspector, TimeScale
from numgap.formats.executorch import etdump
from numgap.formats.executorch.raw_tensors import SCALAR_TYPES
from numgap.formats.flatbuffers import flatbuffer, table_columns
from numgap.formats.flatbuffers.flatbuffer import new
from numgap.formats.flatbuffers.schema import FormatError

names = st.text(max_size=12) | st.text("ab", min_size=90, max_size=120)
identifiers = st.none() | st.integers(0, 2**31 - 1) | st.text(min_size=1, max_size=20)
spans = st.tuples(st.integers(0, 2**63), st.integers(0, 2**62))
events = st.tuples(names, spans, st.integers(-1, 5), identifiers, st.binary(max_size=130))


def test_the_slots_are_those_of_the_schema():
    for table, fields in etdump.SLOTS.items():
        assert list(schema().tables[table]) == fields.split()
    assert set(schema().enums["ScalarType"].values()) <= SCALAR_TYPES.keys()


@given(st.lists(st.lists(events, max_size=6), max_size=4))
def test_events_read_back_as_written(runs):
    written = [[timed(n, s, s + d, i, own, m) for n, (s, d), i, own, m in run] for run in runs]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(etdump, "_EVENTS_AT_ONCE", 5)
        read = etdump.read_dump(dump(*written))
    assert list(np.diff(read.bounds)) == list(map(len, runs))
    for index, expected in enumerate(event for run in runs for event in run):
        key, at = read.keys[read.key[index]], np.array([index])
        span = int(read.start[index]), int(read.elapsed(at)[0])
        metadata = b"".join(read.metadata(at))
        assert (key.name, span, key.instruction, key.identifier, metadata) == expected


def test_values_of_every_kind():
    pair = [new(scalar_type="LONG", sizes=[2], offset=64), new(scalar_type="BOOL", offset=128)]
    values = [
        new(val="Int", int_value=new(int_val=-(2**62))),
        new(val="TensorList", tensor_list=new(tensors=pair)),
        new(val="Bool", bool_value=new(bool_val=True)),
        tensor([2, 3], 192, "BFLOAT16"),
        new(val="Double", double_value=new(double_val=0.1)),
        new(val="Float", float_value=new(float_val=0.5)),
        new(val="Null"),
    ]
    read = etdump.read_dump(dump(map(logged, values)))
    assert [read.value(index) for index in range(7)] == [
        -(2**62),
        [("int64", (2,), (), 64, 16), ("bool", (), (), 128, 1)],
        True,
        ("bfloat16", (2, 3), (3, 1), 192, 12),
        0.1,
        0.5,
        None,
    ]
    assert read.buffer_size == 204


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-2, 2)), min_size=1), st.booleans())
def test_distinct_rows_are_exact_even_where_hashes_collide(rows, collide):
    with pytest.MonkeyPatch.context() as patch:
        if collide:
            patch.setattr(table_columns, "_ODD_MULTIPLIER", np.uint64(0))
        chosen, inverse = table_columns.distinct_rows(list(np.array(rows).T))
    assert [rows[index] for index in chosen[inverse]] == rows and len(chosen) == len(set(rows))


def test_shared_vectors_cannot_make_a_small_file_endless():
    root = flatbuffer.read(schema(), dump([timed("x", 0, 1)] * 200)[4:])
    data = flatbuffer.write(schema(), root.edit(run_data=root["run_data"] * 5000))
    with pytest.raises(FormatError, match="more than the file has room for"):
        etdump.read_dump(data)


def run(durations, start=0):
    """Kernels named by their place: add, mul, add and so on. One tick passes between them."""
    events, now = [], start
    for index, duration in enumerate(durations):
        name = f"native_call_{('add', 'mul')[index % 2]}.out"
        events += [timed(n, now, now + duration, index) for n in (name, "OPERATOR_CALL")]
        now += duration + 1
    return [*events, timed("Method::execute", start, now)]


@given(st.lists(st.tuples(*[st.integers(0, 10**9)] * 3), min_size=1, max_size=9))
def test_a_row_has_the_percentiles_of_each_runs_sum(runs):
    [method] = numgap.inspect(dump(*map(run, runs))).methods
    [add] = [row for row in method.by_op if row.name == "add"]
    sums = [(first + last) / 1e6 for first, _, last in runs]
    expected = [*np.percentile(sums, [10, 50, 90, 99]), np.mean(sums), min(sums), max(sums)]
    assert list(vars(add.time).values()) == pytest.approx(expected) and add.calls == 2
    assert sum(row.share for row in method.by_op) == pytest.approx(1)


def test_a_32_bit_clock_may_wrap_and_a_wide_one_may_not():
    [method] = numgap.inspect(
        dump([timed("Method::execute", 2**32 - 3, 4)]), time_scale="cycles"
    ).methods
    assert method.total.p50 == 7
    with pytest.raises(InputError, match="ends before it starts"):
        numgap.inspect(dump([timed("Method::execute", 2**40, 4)]))
    with pytest.raises(InputError, match="longer than the run"):
        numgap.inspect(dump([timed("OPERATOR_CALL", 0, 99), timed("Method::execute", 0, 9)]))


def test_every_pass_of_a_loop_counts():
    data = dump([timed("OPERATOR_CALL", t, t + n) for t, n in ((0, 1), (5, 2), (9, 4))])
    [event] = Inspector(etdump_data=data, target_time_scale=TimeScale.NS).event_blocks[0].events
    assert event.perf_data.raw == [1, 2, 4]
    [row] = numgap.inspect(data, time_scale="ms").methods[0].by_op
    assert (row.calls, row.time.p50) == (3, 7)


def test_only_a_change_beyond_the_spread_is_clear():
    before = dump(*(run([1000 + i, 500 + 40 * i]) for i in range(9)))
    after = dump(*(run([3000 + i, 520 + 40 * i]) for i in range(9)))
    [method] = numgap.inspect(after, baseline=before, time_scale="ms").methods
    changes = [(c.name, c.after - c.before, c.clear) for c in method.changes]
    assert changes[:3] == [("total", 2020, True), ("add", 2000, True), ("mul", 20, False)]
    [method] = numgap.inspect(dump(run([9000])), baseline=dump(run([1]))).methods
    assert not any(change.clear for change in method.changes)


def test_exports_keep_names_as_text_and_leave_other_files_alone(tmp_path):
    name = '=cmd("x"),\n\x1b[31m'
    profile = numgap.inspect(dump([timed(name, 2000, 5000), *run([7000], 1000)]))
    table, trace = tmp_path / "new" / "p.csv", tmp_path / "p.json"
    for _ in range(2):
        profile.save_csv(table)
        profile.save_trace(trace)
    with table.open(newline="") as file:
        rows = {row["name"]: row for row in csv.DictReader(file)}
    assert float(rows[f"'{name}"]["p50"]) == 0.003 and float(rows["add"]["p50"]) == 0.007
    spans = {
        e["name"]: (e["ts"], e["dur"]) for e in json.loads(trace.read_text())["traceEvents"][2:]
    }
    assert spans == {name: (1, 3), "add.out": (0, 7), "Method::execute": (0, 7.001)}
    with pytest.raises(InputError, match="numgap did not write it"):
        profile.save_csv(trace)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new", "p.json"]
