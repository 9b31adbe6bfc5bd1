"""A build is reused only for a target that would make the same one."""

import importlib
import os
import stat
import sys

import pytest
import torch
from closed_back_ends import Stored, fuse_badly
from support import Composed

import numgap
from numgap.pipeline.cache.target_key import target_key
from numgap.targets.registry import find_target

OPTIONS = {"fuses": False}
BASE = """
from closed_back_ends import Stored, fuse_badly

class Base(Stored):
    def optimize(self, graph):
        {}
"""


def compared(target):
    result = numgap.compare(Composed(lambda m, x: x.tanh() * 3), torch.ones(4), target=target)
    return result.verdict == "fault", result.cached


class Switched(Stored):
    def __init__(self, fuses):
        self.fuses = fuses

    def optimize(self, graph):
        if self.fuses:
            fuse_badly(graph)


def test_a_constructors_argument_is_in_the_key():
    runs = [compared(Switched(fuses)) for fuses in (False, True, False, True)]
    assert runs == [(False, False), (True, False), (False, True), (True, True)]


def test_a_base_class_in_another_file_is_in_the_key(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "leaf.py").write_text("from root import Base\nclass Leaf(Base):\n    name = 'leaf'")
    runs = []
    for body in ("pass", "pass", "fuse_badly(graph)"):
        (tmp_path / "root.py").write_text(BASE.format(body))
        runs.append(compared(importlib.import_module("leaf").Leaf))
        del sys.modules["leaf"], sys.modules["root"]
    assert runs == [(False, False), (False, True), (True, False)]


def test_closures_globals_and_class_attributes_are_in_the_key(monkeypatch):
    def made(level):
        class Made(Stored):
            passes = 1

            def optimize(self, graph):
                return level, OPTIONS["fuses"]

        return Made

    keys = [target_key(made(level)()) for level in (1, 1, 2)]
    changed = made(1)
    changed.passes = 2
    keys.append(target_key(changed()))
    monkeypatch.setitem(OPTIONS, "fuses", True)
    keys.append(target_key(made(1)()))
    assert None not in keys and keys[0] == keys[1] and len(set(map(repr, keys))) == 4


def test_a_target_that_reads_its_environment_is_built_each_time(monkeypatch):
    class Configured(Stored):
        def optimize(self, graph):
            if os.environ.get("FUSES"):
                fuse_badly(graph)

    assert compared(Configured) == (False, False)
    monkeypatch.setenv("FUSES", "1")
    assert compared(Configured) == (True, False)


@pytest.mark.parametrize("state", [object(), __file__, torch.ones(1), [{"deep": sys.stdout}]])
def test_state_that_cannot_be_described_has_no_key(state):
    assert target_key(Switched(state)) is None


@pytest.mark.parametrize("name", ["portable", "xnnpack", "onnxruntime", "coreml", "fp16"])
def test_our_own_targets_have_a_key(name):
    assert target_key(find_target(name)) == target_key(find_target(name)) is not None


@pytest.mark.parametrize("was_there", [False, True])
def test_only_the_user_can_read_the_cache(tmp_path, monkeypatch, was_there):
    folder = tmp_path / "cache"
    if was_there:
        folder.mkdir(mode=0o755)
        (folder / f"build-{'0' * 64}.zip").touch(mode=0o644)
    monkeypatch.setenv("NUMGAP_CACHE_DIR", str(folder))
    compared(Stored)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
