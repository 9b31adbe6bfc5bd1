"""Counts the bytes of the tensors that are alive at once."""

import gc
import shutil
import weakref
from types import SimpleNamespace

import psutil
import pytest
import torch
from planting import planted
from support import int8_program, line_of
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import numgap
from numgap.ir.store import TensorStore

MB = 2**20


class LiveBytes(TorchDispatchMode):
    """Sees all memory that an operator allocates. Mapped files are not made by one."""

    def __init__(self):
        super().__init__()
        self.now = self.peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for storage in storages_in(result) - storages_in((args, kwargs)):
            self.add(storage.nbytes())
            weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)


def storages_in(value):
    leaves = pytree.tree_leaves(value)
    return {leaf.untyped_storage() for leaf in leaves if isinstance(leaf, torch.Tensor)}


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = q @ k.T
        return x + (scores / 3).softmax(-1) @ v


def attention(blocks):
    """Each block makes three tensors of 1 MB."""
    return nn.Sequential(*(Attention() for _ in range(blocks))).eval(), torch.randn(512, 8)


def peak_of(work, *arguments, **options):
    with LiveBytes() as counter:
        result = work(*arguments, **options)
    return counter.peak / MB, result


def test_memory_is_a_bound_however_deep_the_model_and_changes_no_result():
    model, x = attention(6)
    unbounded, free = peak_of(numgap.compare, model, x, target="bf16")
    bounded, tight = peak_of(numgap.compare, model, x, target="bf16", memory=16)
    assert bounded <= 16 < unbounded / 3
    assert (tight.sites, tight.findings) == (free.sites, free.findings)
    for site in free.sites:
        assert all(map(torch.equal, tight.tensors(site), free.tensors(site)))


def test_the_weights_are_in_memory_once():
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(16))).eval()
    peak, _ = peak_of(numgap.compare, model, torch.randn(2, 512), target="bf16", memory=1)
    # The target's own copy is half of the 16 MB.
    assert peak < 8 + 3


def test_shares_are_the_same_when_quantized_weights_are_on_disk():
    layers = nn.Conv1d(8, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(448, 512), nn.Tanh()
    model, x = nn.Sequential(*layers, nn.Linear(512, 512)).eval(), torch.randn(2, 8, 16)
    free, tight = (
        numgap.compare(model, x, target="xnnpack", quantize="int8", memory=memory)
        for memory in (None, 0.06)
    )
    shares = [site.share for site in free.sites]
    assert [site.share for site in tight.sites] == pytest.approx(shares, abs=1e-3)
    assert sum(site.share for site in tight.sites if site.kind == "weight") > 0.05


class ProductShapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.ops.aten.mm.default:
            self.seen.add(tuple(sorted(result.shape)))
        return result


def test_a_ruined_model_needs_no_gradient_of_a_weights_size():
    first, second = nn.Linear(16, 48), nn.Linear(48, 40)
    sizes = torch.tensor([1000.0] * 2 + [1.0] * 46)
    first.weight.data *= sizes[:, None]
    first.bias.data = (first.bias.data + 6) * sizes
    second.weight.data *= 3 / sizes
    second.bias.data -= 6 * (second.weight.data * sizes).sum(1)
    model, x = (
        nn.Sequential(first, second, nn.SiLU(), nn.Linear(40, 24)).eval(),
        torch.randn(64, 16),
    )
    program = int8_program(model, x)
    with ProductShapes() as in_memory:
        free = planted(program, x)
    with TensorStore(0).active(), ProductShapes() as on_disk:
        tight = planted(program, x)
    assert (40, 48) in in_memory.seen - on_disk.seen
    assert free.attribution.method == tight.attribution.method == "alone"
    shares = [site.share for site in free.sites]
    assert [site.share for site in tight.sites] == pytest.approx(shares, abs=1e-3)


def test_a_build_leaves_no_lowered_module_behind():
    from executorch.exir.lowered_backend_module import LoweredBackendModule

    def count():
        gc.collect()
        return sum(type(each) is LoweredBackendModule for each in gc.get_objects())

    before, model = count(), nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    numgap.compare(model, torch.randn(2, 8), target="xnnpack", cache=False)
    assert count() <= before


def test_a_search_holds_no_more_than_one_comparison():
    one, _ = peak_of(numgap.compare, *attention(3), target="bf16")
    peak, repair = peak_of(numgap.fix, *attention(3), target="bf16", min_snr=55)
    assert repair.builds > 1 and peak <= 1.3 * one


def test_a_run_that_cannot_fit_is_refused_with_the_line_of_its_largest_tensor(monkeypatch):
    place = f"aten.matmul at .*:{line_of(Attention.forward, 'k.T')} has 1.0 MB"
    with pytest.raises(numgap.InputError, match=f"{place}.* 12 MB.*raise --memory"):
        numgap.compare(*attention(1), target="portable", memory=8)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=8 * MB))
    with pytest.raises(numgap.InputError, match=f"{place}.*this computer has free"):
        numgap.compare(*attention(1), target="bf16")


def test_a_run_that_the_disk_cannot_hold_is_refused(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10 * MB))
    with pytest.raises(numgap.InputError, match=r"MB of disk.* has 10 MB free"):
        numgap.compare(*attention(6), target="bf16", memory=16)


def test_a_generated_sample_that_does_not_fit_makes_the_run_inconclusive():
    shapes = [{0: torch.export.Dim("batch", min=2, max=8)}]
    x = torch.randn(2, 2**16)
    result = numgap.compare(nn.Tanh(), x, target="portable", dynamic_shapes=shapes, memory=6)
    assert result.verdict == "inconclusive" and "takes 9 MB" in result.unchecked[0]
