"""Cuts some operators out of a recording. What they read from outside becomes a slot."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from numgap.ir.graph import Ref
from numgap.reproducer.codegen.tensors import Style, stand_in
from numgap.reproducer.minify.listing import ListedOp, OpKind, aten
from numgap.reproducer.minify.recording import EXAMPLE, OpRecording
from numgap.results.source.provenance import Operator

_SIZE_ARGUMENTS = ("size", "sizes", "shape", "normalized_shape", "groups", "end", "split_size")
# A wrong write shows in the outputs only after it has been read, perhaps through another buffer.
_CALLS_AFTER_A_WRITE = 2
_NOWHERE = Operator("", "", "", "", None)


@dataclass(frozen=True)
class Cut:
    """One point of the search."""

    members: frozenset[str]
    bypassed: frozenset[str] = frozenset()
    """Operators whose readers get their first input instead."""
    style: Style = "normal"
    styles: Mapping[str, Style] = field(default_factory=dict)
    """The slots that are filled in another style."""
    history: bool = False
    """The example call comes first, and dynamic sizes stay dynamic."""
    strides: bool = True
    in_place: bool = True
    """Operators such as `relu_` stay as they are, even where `relu` would do."""
    sizes: Mapping[int, int] = field(default_factory=dict)
    """What each size becomes, wherever it occurs."""
    most_calls: int | None = None
    zero_state: bool = False
    """Changing buffers start as zeros, whatever the model's do."""


@dataclass
class Slot:
    kind: OpKind
    values: list[Any]
    """For an input, one for each call."""
    dynamic_dims: list[int]
    reader: ListedOp


class Fragment:
    def __init__(self, recording: OpRecording, cut: Cut) -> None:
        self._recording, self._cut, self._listing = recording, cut, recording.listing
        self.slots: dict[str, Slot] = {}
        self.steps: dict[str, ListedOp] = {}
        self.own_numbers: dict[str, Any] = {}
        """The literals that are values of the user's tensors or inputs."""
        members = [self._listing.steps[n] for n in recording.operators if n in cut.members]
        written = {self._base(step.inputs[0]) for step in members if step.writes}
        leaves = self._listing.leaves
        self.state = [n for n in leaves if n in written and leaves[n].kind == "state"]
        self._calls = self._chosen_calls()[: cut.most_calls]
        self.call_count = len(self._calls)
        # Tensors first, since a size may be read from a tensor that a later step brings in.
        for step in members:
            for source in step.inputs:
                if isinstance(self._given(step, source)[0], Tensor):
                    self._add_slot(step, source)
        for step in members:
            self._add_step(step)
        self.outputs = self._find_outputs()
        # Buffers are written back in the order of their declarations.
        held = [name for name in leaves if name in self.slots and leaves[name].kind != "input"]
        self.slots = {name: self.slots[name] for name in held} | self.slots

    @property
    def operators(self) -> list[ListedOp]:
        counted = set(self._recording.operators)
        return [
            s
            for n, s in self.steps.items()
            if n in counted or n not in self._listing.steps
            if s.function is not aten.sym_size.int
        ]

    def _chosen_calls(self) -> list[int]:
        faulty = self._recording.faulty
        if self.state:
            return [*range(faulty + 1), *[faulty] * _CALLS_AFTER_A_WRITE]
        return [EXAMPLE, faulty] if self._cut.history else [faulty]

    def _given(self, step: ListedOp, source: str) -> list[Any]:
        return [self._recording.given(call, step.name, source) for call in self._calls]

    def _skipping(self, name: str) -> str:
        while name in self._cut.bypassed:
            name = self._listing.steps[name].inputs[0]
        return name

    def _is_inside(self, name: str) -> bool:
        step = self._listing.steps.get(name)
        return (step.inputs[0] if step and step.is_item else name) in self._cut.members

    def _base(self, name: str) -> str:
        """Returns the tensor whose memory `name` shares, as far as the fragment can tell."""
        while self._is_inside(name := self._skipping(name)):
            if not (step := self.steps.get(name) or self._listing.steps[name]).aliases:
                break
            name = step.inputs[0]
        return name

    def _add_slot(self, reader: ListedOp, source: str) -> None:
        step = reader
        while source in self._cut.bypassed:
            step = self._listing.steps[source]
            source = step.inputs[0]
        if self._is_inside(source) or source in self.slots:
            return
        values, leaf = self._given(step, source), self._listing.leaves.get(source)
        kind: OpKind = "input"
        if leaf and source in self.state:
            kind, values = "state", [leaf.value.detach()]
        elif self._recording.is_constant(source):
            kind, values = leaf.kind if leaf else "buffer", values[:1]
        varying = [d for d in range(values[0].dim()) if len({v.shape[d] for v in values}) > 1]
        declared = self._listing.dynamic_dims.get(source, []) if self._cut.history else []
        dynamic = sorted({*varying, *declared}) if kind == "input" else []
        self.slots[source] = Slot(kind, list(map(self._resized, values)), dynamic, reader)

    def _resized(self, tensor: Tensor) -> Tensor:
        sizes = [self._cut.sizes.get(size, size) for size in tensor.shape]
        return tensor if sizes == list(tensor.shape) else tensor[tuple(map(slice, sizes))].clone()

    def _add_step(self, step: ListedOp) -> None:
        step = self._resized_step(step).mapped(lambda source: self._argument(step, source))
        target = step.inputs[0] if step.writes else None
        is_inner = target and target == self._base(target) and target not in self._listing.leaves
        # An inner tensor that the model overwrote must not become a write to an input.
        if is_inner and (target in self.slots or not self._cut.in_place):
            step = dataclasses.replace(step, function=_out_of_place(step.function))
        self.steps[step.name] = step

    def _resized_step(self, step: ListedOp) -> ListedOp:
        def resized(name: str, value: Any) -> Any:
            if name not in _SIZE_ARGUMENTS:
                return value
            if isinstance(value, list | tuple):
                return [resized(name, item) for item in value]
            return self._cut.sizes.get(value, value) if type(value) is int else value

        if not self._cut.sizes or step.schema is None:
            return step
        given = {name: resized(name, value) for name, value in step.named().items()}
        args = tuple(given.values())[: len(step.args)]
        return dataclasses.replace(step, args=args, kwargs={n: given[n] for n in step.kwargs})

    def _argument(self, reader: ListedOp, source: str) -> Any:
        values = self._given(reader, source)
        if not isinstance(values[0], Tensor):
            return self._number(reader, source, values)
        source = self._skipping(source)
        if source not in self.slots and self._listing.steps[source].is_item:
            self.steps.setdefault(source, self._listing.steps[source])
        return Ref(source)

    def _number(self, reader: ListedOp, source: str, values: list[Any]) -> Any:
        """Returns a literal if the number is fixed, or else an input's size, or the step that
        computes it.
        """
        values = [self._cut.sizes.get(v, v) if type(v) is int else v for v in values]
        is_open = self._cut.history and source in self._listing.symbolic
        if not is_open and all(value == values[0] for value in values):
            return self._literal(source, values[0])
        for name, slot in self.slots.items():
            for dim in slot.dynamic_dims:
                if [tensor.shape[dim] for tensor in slot.values] == values:
                    size = f"{name}.shape[{dim}]"
                    args = (Ref(name), dim)
                    self.steps.setdefault(
                        size, ListedOp(size, aten.sym_size.int, args, {}, _NOWHERE)
                    )
                    return Ref(size)
        if (maker := self._listing.steps.get(source)) is None:
            self.slots.setdefault(source, Slot("input", values, [], reader))
        elif source not in self.steps:
            for name in maker.inputs:
                if isinstance(self._given(maker, name)[0], Tensor):
                    self._add_slot(maker, name)
            self._add_step(maker)
        return Ref(source)

    def _literal(self, source: str, value: Any) -> Any:
        if not self._listing.is_data(source):
            return value
        if type(value) is float and self._cut.styles.get(source, self._cut.style) != "own":
            return stand_in(value)
        self.own_numbers[source] = value
        return value

    def _find_outputs(self) -> list[str]:
        self._drop_idle_views()
        outputs: list[str] = []
        order = list(self.steps.values())
        for index, step in enumerate(order):
            later = {source for each in order[index + 1 :] for source in each.inputs}
            if step.writes:
                base = self._base(step.inputs[0])
                if base not in self.state and base not in map(self._base, later):
                    outputs.append(base)
            elif step.name not in later:
                outputs += self._results_of(step)
        for name in () if outputs else self.state:
            shown = f"{name}.clone()"
            self.steps[shown] = ListedOp(shown, aten.clone.default, (Ref(name),), {}, _NOWHERE)
            outputs.append(shown)
        return list(dict.fromkeys(outputs))

    def _drop_idle_views(self) -> None:
        """Drops unread views of a mutable buffer, since to return one would test something else."""
        for name, step in reversed(list(self.steps.items())):
            is_read = any(name in each.inputs for each in self.steps.values())
            if step.aliases and not step.writes and not is_read and self._base(name) in self.state:
                del self.steps[name]

    def _results_of(self, step: ListedOp) -> list[str]:
        users = [self._listing.steps[name] for name in self._recording.users[step.name]]
        items = [user for user in users if user.is_item]
        items = [item for item in items if self._recording.users[item.name]] or items
        self.steps |= {item.name: item for item in items}
        return [item.name for item in items] or [step.name]


def _out_of_place(function: Any) -> Any:
    name, _, overload = function.__name__.partition(".")
    packet = getattr(torch.ops.aten, name.removesuffix("_"), None) if name != "copy_" else None
    return getattr(packet, overload, function)
