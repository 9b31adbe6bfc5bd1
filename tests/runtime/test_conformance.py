"""Every target of ours passes the kit, and the kit fails targets that break its rules."""

from importlib.metadata import distribution

import pytest
import torch
from closed_back_ends import Stored

from numgap.testing import check_target

# tests/phones has the other two.
OURS = sorted(
    distribution("numgap").entry_points.select(group="numgap.targets").names - {"litert", "qnn"}
)


@pytest.mark.parametrize("name", OURS)
def test_our_target_conforms(name):
    check_target(name)


class Repeating(Stored):
    def execute(self, folder, samples):
        return super().execute(folder, samples[:1]) * len(samples)


class Reversing(Stored):
    def call(self, module, args, kwargs):
        return torch.utils._pytree.tree_leaves(module(*args, **kwargs))[::-1]


class Remembering(Stored):
    """Keeps a part of its build in memory, where the cache cannot."""

    def compile(self, exported, folder):
        self.built = True
        super().compile(exported, folder)

    def execute(self, folder, samples):
        assert self.built
        return super().execute(folder, samples)


@pytest.mark.parametrize(
    ("kind", "problem"),
    [
        (Repeating, "state: it finds a fault: 0"),
        (Reversing, "healthy model: it finds a fault"),
        (Remembering, "healthy model: .*could not run"),
    ],
)
def test_a_broken_target_is_told_what_is_wrong(kind, problem):
    with pytest.raises(AssertionError, match=problem):
        check_target(kind)
