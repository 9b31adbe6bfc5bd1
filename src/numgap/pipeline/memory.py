"""Divides a run's memory, and refuses a run that cannot fit before its long work starts."""

from __future__ import annotations

import math
import shutil
from collections.abc import Sequence
from typing import Any

import psutil
import torch
from torch.utils import _pytree as pytree

from numgap.errors import InputError
from numgap.ir.graph import Op, ReferenceGraph, Role, Values
from numgap.ir.store import TensorStore, is_dense
from numgap.storage.full_disk import temporary_folder

_MB = 2**20
# Without --memory, a run stays in memory if it fits this. A larger one goes to disk almost whole,
# since keeping a part of it would gain little.
_SMALL_RUN_BYTES = 768 * _MB
# The bytes in the store, and those that the probes of one pass add to the runtime's process.
_SMALL_RUN_LIMITS, _LARGE_RUN_LIMITS = (_SMALL_RUN_BYTES, 512 * _MB), (32 * _MB, 128 * _MB)
# Judging a tensor holds this many of its size, most of them in float64.
_WORKING_COPIES = 12
# Each result is stored as the float model has it, as expected and as the target has it.
_STORED_COPIES = 3


class DoesNotFit(InputError):
    pass


class MemoryPlan:
    def __init__(self, megabytes: float | None, weight_bytes: int) -> None:
        """`megabytes` bounds the activations: those in the store, in the runtime and in work."""
        self._bound = math.inf if megabytes is None else megabytes * _MB
        self.is_large = 4 * weight_bytes > _SMALL_RUN_BYTES
        """The run's tensors go to disk, and the runtime's process ends whenever it is idle."""
        self.store = TensorStore(0)
        self._divide(self._bound)
        self._measured = -1
        """The bytes of the largest inputs so far. The next two figures are for those."""
        self._stored_a_call = self._dequantized = 0

    @property
    def samples_at_once(self) -> int:
        """How many samples of a data set fit in memory, with what their gradient pass keeps."""
        # Not by the free memory: all ranks, and a resumed run, must cut the same windows.
        window = _SMALL_RUN_BYTES if self._bound == math.inf else self._bound / 2
        return max(int(window // (1.6 * self._stored_a_call + 1)), 1)

    def fit(self, graph: ReferenceGraph, samples: Sequence[Sequence[Any]]) -> None:
        """Raises DoesNotFit if the memory or the disk cannot hold a run of these samples."""
        given = [sum(map(_bytes, flat)) for flat in samples]
        if given and max(given) > self._measured:
            index = given.index(max(given))
            first = 0 if graph.with_role(Role.STATE_WRITE) else index
            self._plan(_result_bytes(graph, samples[first : index + 1]))
            self._measured = given[index]
        folder = temporary_folder()
        stored = self._stored_a_call * sum(given) / max(self._measured, 1) + self._dequantized
        if stored > self.store.budget + (space := shutil.disk_usage(folder).free):
            raise DoesNotFit(
                f"The run's tensors take about {stored / _MB:,.0f} MB of disk, and {folder} has "
                f"{space / _MB:,.0f} MB free. Set TMPDIR to another folder, give fewer or smaller "
                "samples, or give them as --data, which keeps only a few."
            )

    def _plan(self, sizes: dict[Op, int]) -> None:
        varying = {op: size for op, size in sizes.items() if not op.is_constant}
        largest = max(varying, key=varying.__getitem__, default=None)
        working = _WORKING_COPIES * varying[largest] if largest else 0
        room = min(self._bound, free := psutil.virtual_memory().available)
        if largest and working > room:
            line, is_bound = largest.operator.source, self._bound < free
            place = f" at {line.file}:{line.line}" if line else ""
            limit = "--memory allows" if is_bound else "this computer has free"
            raise DoesNotFit(
                f"The result of {largest.operator.op}{place} has {sizes[largest] / _MB:,.1f} MB. "
                f"Judging it takes {math.ceil(working / _MB):,} MB, and {limit} {room / _MB:,.1f}. "
                f"Give smaller inputs{', or raise --memory' if is_bound else ''}."
            )
        self._stored_a_call = _STORED_COPIES * sum(varying.values())
        self._dequantized = sum(size for op, size in sizes.items() if op.is_weight_qdq)
        self.is_large |= self._stored_a_call > _SMALL_RUN_BYTES
        self._divide(room - working)

    def _divide(self, spare: float) -> None:
        usual = _LARGE_RUN_LIMITS if self.is_large else _SMALL_RUN_LIMITS
        limits = usual if self._bound == math.inf else (math.inf, math.inf)
        self.store.budget, probes = (min(spare / 2, limit) for limit in limits)
        self.probe_megabytes = probes / _MB


@torch.no_grad()
def _result_bytes(graph: ReferenceGraph, samples: Sequence[Sequence[Any]]) -> dict[Op, int]:
    """The new memory that each operator's result takes. A view takes none."""
    sizes = {}

    def note(call: int, op: Op, result: Any, values: Values) -> Any:
        is_view = op.qdq is None and not _storages(result).isdisjoint(
            _storages([values[name] for name in op.inputs])
        )
        sizes[op] = 0 if is_view else sum(map(_bytes, pytree.tree_leaves(result)))
        return result

    graph.outputs_for(samples, note)
    return sizes


def _storages(value: Any) -> set[torch.UntypedStorage]:
    return {leaf.untyped_storage() for leaf in pytree.tree_leaves(value) if _bytes(leaf)}


def _bytes(value: Any) -> int:
    """Half-precision tensors count as the float32 ones that the analysis makes of them."""
    if not is_dense(value):
        return 0
    return value.numel() * max(value.element_size(), 4 * value.is_floating_point())
