"""Damaged files give exit status 2, and never a crash or a hang. The mutations are seeded."""

import io
import json
import pickle
import random
import zipfile

import pytest
import torch
from recordings import net
from support import run_numgap

import numgap
from numgap import InputError
from numgap.compat.executorch import Inspector
from numgap.formats import archive, program_json
from numgap.formats.flatbuffers.schema import FormatError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
GRAPH = "edge_dialect_exported_program/forward"


def rewritten(etrecord, changes, compression=zipfile.ZIP_STORED):
    data = io.BytesIO()
    with zipfile.ZipFile(etrecord) as old, zipfile.ZipFile(data, "w", compression) as new:
        for name in old.namelist():
            change = changes.get(name, lambda content: content)
            new.writestr(name, change(old.read(name)))
    return data.getvalue()


def bomb(content):
    return content + b" " * (archive.ALWAYS_ALLOWED + 1)


DAMAGE = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 300],
    "overwritten": lambda data: data[:12] + b"\xff" * (len(data) - 12),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("which", ["etdump", "etrecord", "buffer", "pte"])
def test_the_command_exits_with_2_before_it_imports_torch(which, damage, tmp_path):
    files, path = net("xnnpack"), tmp_path / f"damaged.{which}"
    path.write_bytes(DAMAGE[damage](getattr(files, which).read_bytes()))
    given = vars(files) | {which: path}
    arguments = ["inspect", given["etdump"], "--etrecord", given["etrecord"]]
    arguments = (
        ["delegation", path] if which == "pte" else [*arguments, "--buffer", given["buffer"]]
    )
    (tmp_path / "torch.py").write_text("raise SystemExit(77)")
    done = run_numgap(*arguments, "--json", cold=True, cwd=tmp_path)
    assert done.returncode == 2, done.stderr
    assert str(path) in json.loads(done.stdout)["error"]["message"]


def test_files_given_in_each_others_place_are_named():
    files = net("xnnpack")
    for arguments, message in (
        ((files.etrecord,), "is an ETRecord, and should be an ETDump"),
        ((files.etdump, files.pte), "is a .pte program, and should be an ETRecord"),
        ((files.etdump, files.etrecord, files.etdump), "is an ETDump, and should be a debug"),
        ((files.etdump.parent,), "is not a file"),
        ((files.etdump.read_bytes() * 2,), "other data follows"),
    ):
        with pytest.raises(InputError, match=message):
            numgap.inspect(*arguments)


def test_a_compressed_record_and_a_padded_dump_read_as_clean_ones(tmp_path):
    files = net("xnnpack")
    (tmp_path / "r").write_bytes(rewritten(files.etrecord, {}, zipfile.ZIP_DEFLATED))
    profile = numgap.inspect(files.etdump.read_bytes() + bytes(100), tmp_path / "r")
    assert profile.methods == numgap.inspect(files.etdump, files.etrecord).methods


def test_zips_that_inflate_too_far_are_refused(tmp_path):
    files, path = net("xnnpack"), tmp_path / "bomb.pt2"
    path.write_bytes(rewritten(files.etrecord, {GRAPH: bomb}, zipfile.ZIP_DEFLATED))
    done = run_numgap("inspect", files.etdump, "--etrecord", path)
    assert done.returncode == 2 and "past the limit of 64 MiB or 100 times" in done.stderr
    with pytest.raises(InputError, match="past the limit"):
        numgap.compare(path, target="portable")

    def nested(saved):
        with zipfile.ZipFile(io.BytesIO(saved)) as inner:
            changes = dict.fromkeys(inner.namelist()[:1], bomb)
        return rewritten(io.BytesIO(saved), changes, zipfile.ZIP_DEFLATED)

    path.write_bytes(rewritten(files.etrecord, {"representative_inputs": nested}))
    with pytest.raises(InputError, match="past the limit"):
        numgap.inspect(files.etdump, path, files.buffer)


class Plants:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_weights_are_loaded_only_when_needed_and_nothing_in_a_record_is_run(tmp_path):
    files, path, planted = net("xnnpack"), tmp_path / "record", tmp_path / "planted"
    torch.save({"weight": Plants(planted)}, saved := io.BytesIO())
    code = json.dumps({"as_expr": {"expr_str": f"open({str(planted)!r}, 'w')"}}).encode()
    for entry, change, message in (
        (f"{GRAPH}_state_dict", lambda _: saved.getvalue(), "pickled objects"),
        ("representative_inputs", lambda _: pickle.dumps(Plants(planted)), "not a whole zip"),
        (GRAPH, lambda old: old.replace(b'set": {"as_int": 0}', b'set": ' + code), "arithmetic"),
        (GRAPH, lambda old: old.replace(b'"x"', b'"x=print(1)"'), "valid name"),
        (GRAPH, lambda old: old.replace(b'"conv.bias"', b"true"), "valid name"),
    ):
        path.write_bytes(rewritten(files.etrecord, {entry: change}))
        assert numgap.inspect(files.etdump, path).methods[0].by_line
        with pytest.raises(InputError, match=message):
            numgap.inspect(files.etdump, path, files.buffer)
    assert not planted.exists()


def test_sizes_that_export_writes_count_as_arithmetic():
    for text in (
        "s0",
        "Max(1, (s77//2))",
        "Mul(Integer(3), Symbol('s7', positive=True))",
        "u0 >= 0",
    ):
        program_json.check_expressions({"expr_str": text})
    for text in ("s0.func", "S('1')", "Symbol('a b')", "[x for x in s0]", "exec(s0)"):
        with pytest.raises(FormatError):
            program_json.check_expressions({"expr_str": text})


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at = rng.randrange(len(data) // 4) * 4
        choices = [rng.randbytes(1), rng.randbytes(4), bytes(4), b"\xff" * 4, b"\xff\xff\xff\x7f"]
        new = rng.choice(choices)
        data[at : at + len(new)] = new
    return bytes(data)


def mutated_json(content, rng):
    document = json.loads(content)
    holder, key = None, None
    item = document
    while isinstance(item, dict | list) and item and (holder is None or rng.random() < 0.9):
        holder, key = item, rng.choice(list(item) if isinstance(item, dict) else range(len(item)))
        item = holder[key]
    replacement = rng.choice([None, -1, 2**70, 1e999, "", "x", [], {}, [[]], {"a": 1}, True, ...])
    if replacement is ...:
        del holder[key]
    else:
        holder[key] = replacement
    return json.dumps(document)


def count_refusals(attempts):
    refused = 0
    for attempt in attempts:
        try:
            attempt()
        except InputError:
            refused += 1
    return refused


def read_everything(etdump, etrecord, buffer=None):
    json.loads(numgap.inspect(etdump, etrecord).to_json())
    inspector = Inspector(etdump_data=etdump, etrecord=etrecord, debug_buffer_path=buffer)
    inspector.find_total_for_module("blocks")
    for block in inspector.event_blocks:
        assert block.run_output is not None and all(event.asdict() for event in block.events)


def test_mutated_dumps():
    files, rng = net("quantized"), random.Random(0)
    dumps = [mutated(files.etdump.read_bytes(), rng) for _ in range(400)]
    attempts = [lambda d=d: read_everything(d, files.etrecord, files.buffer) for d in dumps]
    assert 100 < count_refusals(attempts) < 400


def test_mutated_records(tmp_path):
    files, rng, path = net("quantized"), random.Random(0), tmp_path / "record"

    def attempt():
        entry = rng.choice([GRAPH, GRAPH, "debug_handle_map", "delegate_map", None])
        data = rewritten(files.etrecord, {entry: lambda content: mutated_json(content, rng)})
        path.write_bytes(data if entry else data[:-900] + mutated(data[-900:], rng))
        read_everything(files.etdump.read_bytes(), path)

    assert 50 < count_refusals([attempt] * 300) < 300


def test_mutated_programs():
    data, rng = net("xnnpack").pte.read_bytes(), random.Random(0)
    programs = [mutated(data, rng) for _ in range(300)]
    assert 30 < count_refusals([lambda p=p: numgap.delegation(p).to_json() for p in programs]) < 300
