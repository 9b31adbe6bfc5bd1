"""Damage to the cache costs time, and never changes a result."""

import random
import re
import zipfile

import pytest
import torch
from closed_back_ends import Stored
from torch import nn

import numgap
from numgap.pipeline.cache.build_cache import BuildCache, key_of


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMGAP_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_whichever_byte_changes_a_build_is_whole_or_missing(tmp_path, cache):
    files = {"a": b"program", "b": b"plan"}
    for name, content in files.items():
        (tmp_path / "build").mkdir(exist_ok=True)
        (tmp_path / "build" / name).write_bytes(content)
    builds, key = BuildCache(cache, 10**6), key_of([])
    builds.store(key, tmp_path / "build")
    [entry] = cache.iterdir()
    whole, outcomes = entry.read_bytes(), set()
    for at in range(len(whole)):
        for change in (8, 64):
            entry.write_bytes(whole[:at] + bytes([whole[at] ^ change]) + whole[at + 1 :])
            (folder := tmp_path / f"{at}-{change}").mkdir()
            outcomes.add(found := builds.restore(key, folder))
            assert {p.name: p.read_bytes() for p in folder.iterdir()} == (files if found else {})
    assert outcomes == {True, False}


def test_damaged_builds_are_made_again(cache):
    x, layer = torch.randn(2, 4), nn.Linear(4, 4)

    def compare(model=layer):
        return numgap.compare(model, x, target=Stored)

    compare(nn.Linear(4, 4))
    [other] = cache.iterdir()
    first = compare()
    [entry] = set(cache.iterdir()) - {other}
    damages = [
        lambda: entry.write_bytes(random.Random(0).randbytes(1000)),
        lambda: zipfile.ZipFile(entry, "w").close(),
        lambda: entry.write_bytes(other.read_bytes()),
    ]
    for damage in damages:
        damage()
        assert compare() == first and not first.cached
    assert compare().cached


def test_a_cache_that_cannot_be_written_costs_a_note(cache):
    cache.write_text("mine")
    result = numgap.compare(nn.Linear(4, 4), torch.randn(2, 4), target=Stored)
    assert result.verdict == "match" and "was not cached" in result.notes[0]
    assert cache.read_text() == "mine"


def test_damaged_progress_is_not_resumed(cache):
    calls, model, rows = [], nn.Linear(4, 4), torch.randn(40, 4)

    def metric(reference, output):
        calls.append(None)
        if len(calls) == 38:
            raise KeyboardInterrupt
        return 0.0

    def compare():
        return numgap.compare(model, rows[:1], target="fp16", data=rows, metric=metric)

    with pytest.raises(KeyboardInterrupt):
        compare()
    [progress] = cache.iterdir()
    whole = progress.read_bytes()
    assert "resumed" in compare().notes[-1]
    progress.write_bytes(re.sub(rb'"metric": 0', b'"metric": 7', whole, count=1))
    result = compare()
    assert result.metric == 0 and result.notes == []
