"""The table of limits in docs/reference/compare.md. The large files are sparse, so take no room."""

import csv
import os
import re
import shutil
import tracemalloc
import zipfile

import numpy
import pytest
import torch
from support import ROOT, Composed
from torch import nn

import numgap
from numgap.loading.data.sources import open_source
from numgap.storage import limits

X = torch.ones(1, 4)


def compare(model=None, inputs=X, **options):
    return numgap.compare(model or nn.Linear(4, 4), inputs, target="fp16", **options)


def nested(value, depth, wrap=lambda inner: [inner]):
    for _ in range(depth):
        value = wrap(value)
    return value


def stated(text):
    page = ROOT / "docs" / "reference" / "compare.md"
    table = page.read_text("utf-8").partition("## Limits")[2]
    return any(re.match(rf"\|.*{text}", row, re.IGNORECASE) for row in table.splitlines())


@pytest.mark.parametrize(
    ("name", "limit", "use"),
    [
        ("model.py", limits.MODEL_FILE, compare),
        ("recipe.yaml", limits.YAML, lambda path: compare(recipe=path)),
        ("config.yaml", limits.YAML, lambda path: numgap.watch(nn.Linear(4, 4), path)),
        ("texts.csv", limits.TEXTS, lambda path: compare(data=path)),
        ("result.json", limits.DOCUMENT, lambda path: numgap.load(path.parent)),
        ("fix.json", limits.DOCUMENT, numgap.report),
        ("watch.json", limits.DOCUMENT, lambda path: numgap.load_log(path.parent)),
    ],
)
def test_a_file_beyond_its_limit_is_refused_unread(tmp_path, name, limit, use):
    shutil.copy(ROOT / "tests" / "stored" / "log-format-1" / "stats.jsonl", tmp_path)
    (path := tmp_path / name).touch()
    os.truncate(path, limit.mebibytes * 2**20 + 1)

    def refused():
        with pytest.raises(numgap.InputError, match=f"larger than {limit.mebibytes:,} MiB"):
            use(path)

    assert peak_of(refused) < 4 * 2**20
    assert stated(f"{limit.kind}.*{limit.mebibytes:,} MiB")


def peak_of(work):
    """The first call makes the imports."""
    work()
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_log_without_line_ends_is_not_read_whole(tmp_path):
    (path := tmp_path / "stats.jsonl").write_text("x")
    os.truncate(path, 2**28)

    def refused():
        with pytest.raises(numgap.InputError, match=r"Line 1 .* is not a row"):
            numgap.load_log(path)

    assert peak_of(refused) < 8 * limits.LONGEST_ROW


def test_archives_that_inflate_too_far(tmp_path):
    with zipfile.ZipFile(tmp_path / "rows.npz", "w") as archive:
        archive.writestr("rows.npy", b"")
        archive.infolist()[0].file_size = 2**60
    with pytest.raises(numgap.InputError, match=r"rows.npz unpacks to.*set TMPDIR"):
        compare(data=tmp_path / "rows.npz")
    with pytest.raises(numgap.InputError, match="would inflate"):
        compare(data=shutil.copy(tmp_path / "rows.npz", tmp_path / "rows.pt"))


def test_what_users_really_bring_is_within_the_limits(tmp_path):
    book, usual = "word " * 200_000 + "end", csv.field_size_limit()
    (tmp_path / "books.csv").write_text(f'text\n"{book}"\n')
    with open_source(tmp_path / "books.csv") as source:
        assert [record.content for record in source.records] == [book]
    assert csv.field_size_limit() == usual
    numpy.savez_compressed(tmp_path / "masks.npz", numpy.zeros((70, 2**20), bool))
    with open_source(tmp_path / "masks.npz") as source:
        assert len(source.records) == 1


def test_inputs_may_nest_to_the_limit():
    def forward(_, value):
        while isinstance(value, list):
            [value] = value
        return value * 2

    deepest = limits.DEEPEST_INPUTS
    assert compare(Composed(forward), nested(X, deepest)).passes(60)
    loop = []
    loop.append(loop)
    for options in ({"inputs": nested(X, deepest + 1)}, {"samples": [loop]}, {"data": [loop]}):
        with pytest.raises(numgap.InputError, match=f"nested more than {deepest} deep"):
            compare(Composed(forward), **options)
    assert stated(f"inputs.* {deepest} ")


def test_modules_may_nest_to_the_limit():
    deepest = limits.DEEPEST_MODULES
    result = compare(nested(nn.Linear(4, 4), deepest, nn.Sequential))
    assert result.sites[-1].module == ".".join("0" * deepest)
    for depth in (deepest + 1, 2000):
        with pytest.raises(numgap.InputError, match=f"nested more than {deepest} deep"):
            compare(nested(nn.Linear(4, 4), depth, nn.Sequential))
    assert stated(f"modules.* {deepest} ")


@pytest.mark.parametrize(
    ("name", "depth", "use", "message"),
    [
        ("recipe.yaml", 22, lambda path: compare(recipe=path), "too deep"),
        ("recipe.yaml", 600, lambda path: compare(recipe=path), "too deep"),
        ("result.json", 10**6, lambda path: numgap.load(path.parent), "Cannot read"),
        ("texts.jsonl", 10**6, lambda path: compare(data=path), "is not JSON"),
    ],
)
def test_a_file_that_nests_too_deeply_is_refused(tmp_path, name, depth, use, message):
    (tmp_path / name).write_text("[" * depth + "]" * depth)
    with pytest.raises(numgap.InputError, match=message):
        use(tmp_path / name)
