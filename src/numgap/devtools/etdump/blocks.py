"""Groups a dump's runs by the events that they logged, and sorts those events by instruction."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from numgap.formats.executorch.etdump import Dump, EventKey, LoggedTensor
from numgap.formats.flatbuffers.schema import FormatError
from numgap.formats.flatbuffers.table_columns import Column

RUN = "Method::execute"
LOADING = ("Method::init", "Program::load_method")
_KERNEL_PREFIX = "native_call_"
_CALLS = ("OPERATOR_CALL", "DELEGATE_CALL", "JF_CALL", "MOVE_CALL", "FREE_CALL")

Columns = list[int]
"""Places in a run's events. A loop gives one event several."""


@dataclass
class Instruction:
    number: int
    call_name: str = ""
    call: Columns = field(default_factory=list)
    """The runtime's own event around it."""
    kernel_name: str = ""
    """For example `add.out`. Kernels that were registered by hand log none."""
    kernel: Columns = field(default_factory=list)
    inner: dict[int | str, Columns] = field(default_factory=dict)
    logged: Columns = field(default_factory=list)
    inner_logged: dict[int | str, Columns] = field(default_factory=dict)

    @property
    def is_delegate(self) -> bool:
        return self.call_name == "DELEGATE_CALL" or bool(self.inner or self.inner_logged)

    @property
    def timed(self) -> Columns:
        return self.call or self.kernel


class Block:
    """Runs that logged the same events in the same order."""

    def __init__(self, dump: Dump, runs: Sequence[int]) -> None:
        self.dump, self.runs = dump, np.array(runs)
        self.name = dump.run_names[runs[0]]
        self.bundled_input = int(dump.bundled_inputs[runs[0]])
        numbers = dump.key[dump.bounds[runs[0]] : dump.bounds[runs[0] + 1]]
        self.keys = [dump.keys[number] for number in numbers.tolist()]
        self.instructions: dict[int, Instruction] = {}
        self.whole: Columns = []
        self.outputs: Columns = []
        self.numbers: Columns = []
        """Outputs that are no tensors, which the runtime does not mark as outputs."""
        self.others: dict[EventKey, Columns] = {}
        for column, key in enumerate(self.keys):
            self._sort(column, key)

    @property
    def is_run(self) -> bool:
        return bool(self.whole or self.instructions or self.outputs)

    @functools.cached_property
    def has_jumps(self) -> bool:
        return any(step.call_name == "JF_CALL" for step in self.instructions.values())

    def events(self, columns: Columns) -> Column:
        """Return the dump's events, with a row for each run."""
        return self.dump.bounds[self.runs][:, None] + np.array(columns, np.int64)

    def ticks(self, columns: Columns) -> Column:
        """Return how long each run spent in these events."""
        return self.dump.elapsed(self.events(columns)).sum(axis=1, dtype=np.float64)

    def tensors(self, column: int, run: int = 0) -> list[LoggedTensor]:
        event = int(self.dump.bounds[self.runs[run]]) + column
        return self.dump.tensors(event, event + 1)

    def check_times(self) -> None:
        timed = [column for step in self.instructions.values() for column in step.timed]
        if self.whole and timed and (self.ticks(timed) > self.ticks(self.whole)).any():
            raise FormatError("a run's instructions last longer than the run")

    def _sort(self, column: int, key: EventKey) -> None:
        if key.type == "output":
            self.outputs.append(column)
        elif key.type == "timed" and key.name == RUN:
            self.whole.append(column)
        elif key.type == "logged" and key.chain < 0:
            self.numbers.append(column)
        elif key.type == "logged" and key.instruction >= 0:
            step = self._instruction(key)
            if key.identifier is None:
                step.logged.append(column)
            else:
                step.inner_logged.setdefault(key.identifier, []).append(column)
        elif key.type == "timed":
            self._sort_timed(column, key)

    def _sort_timed(self, column: int, key: EventKey) -> None:
        is_inside = key.instruction >= 0 and key.chain >= 0
        if is_inside and key.identifier is not None:
            self._instruction(key).inner.setdefault(key.identifier, []).append(column)
        elif is_inside and key.name in _CALLS:
            step = self._instruction(key)
            step.call_name = key.name
            step.call.append(column)
        elif is_inside and key.name.startswith(_KERNEL_PREFIX):
            step = self._instruction(key)
            step.kernel_name = key.name.removeprefix(_KERNEL_PREFIX)
            step.kernel.append(column)
        else:
            self.others.setdefault(key, []).append(column)

    def _instruction(self, key: EventKey) -> Instruction:
        return self.instructions.setdefault(key.instruction, Instruction(key.instruction))


def group_runs(dump: Dump, *, by_shape: bool = False) -> list[Block]:
    groups: dict[tuple[object, ...], list[int]] = {}
    bounds, bundled = dump.bounds.tolist(), dump.bundled_inputs.tolist()
    for run, name in enumerate(dump.run_names):
        if events := dump.key[bounds[run] : bounds[run + 1]].tobytes():
            shapes = dump.layouts_of_run(run) if by_shape else None
            groups.setdefault((name, bundled[run], events, shapes), []).append(run)
    blocks = [Block(dump, runs) for runs in groups.values()]
    for block in blocks:
        block.check_times()
    return blocks
