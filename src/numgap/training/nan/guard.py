"""Notes the extremes of the tensors that pass between modules, on every step."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from numgap.numerics.statistics.passes import Pending, finish, ready, start_extremes
from numgap.training import shards
from numgap.training.layers import Layer
from numgap.training.nan.culprit import find_culprit
from numgap.training.nan.node_places import NodePlaces
from numgap.training.nan.records import (
    Damage,
    GuardEvent,
    Measure,
    ModuleCall,
    call_site,
    is_alarming,
    largest_measures,
    sampled_extremes,
)
from numgap.training.nan.replay import ModuleReplay
from numgap.training.taps.values import floats_in, version_of


class Guard:
    def __init__(self, blocks: Mapping[nn.Module, bool], *, is_on: bool, may_replay: bool) -> None:
        self.is_on, self._may_replay, self._blocks = is_on, may_replay, blocks
        self.routine: dict[tuple[str, str], Damage] = {}
        self.places = NodePlaces()
        self.is_failing = False
        """Whether the last step failed, so that this one's failure may be no news."""
        self._is_thorough = True
        self._measures: list[Measure] = []
        self._events: list[GuardEvent] = []
        self._scanned: dict[int, tuple[weakref.ref[Tensor], int, GuardEvent]] = {}
        self._replays: dict[ModuleCall, ModuleReplay | None] = {}
        """For the calls of this pass whose own code is known to have handed on damage."""
        self._is_output_spoilt = False
        self._folded: tuple[int, set[tuple[tuple[str, str], Damage]]] = 0, set()
        """How many scans the last fold has kept, and their damage."""

    def begin_step(self, is_thorough: bool) -> None:
        """In a step that is not thorough, each block counts as one layer."""
        self._is_thorough = is_thorough
        self.places.reset()

    @property
    def position(self) -> int:
        """The number of scans in this step so far."""
        return len(self._events)

    @property
    def is_alarmed(self) -> bool:
        """Whether the step has shown a tensor so far that could spoil a gradient."""
        return any(is_alarming(m.pending, is_signed=m.layer.has_gemms) for m in self._measures)

    def covers(self, layer: Layer) -> bool:
        is_outside = self._is_thorough or self._blocks.get(layer.host or layer.module, True)
        return self.is_on and is_outside

    def open_call(self, layer: Layer, parent: ModuleCall | None) -> ModuleCall:
        call = ModuleCall(layer, parent, call_site() if self.is_on else None)
        call.previous = parent.last_child if parent else self._last_outermost()
        call.is_closed = not self._is_thorough and self._blocks.get(layer.module, False)
        return call

    def close_call(self, call: ModuleCall, args: Any, kwargs: Any) -> None:
        may_replay = self._may_replay and not self.is_failing
        if call in self._replays and may_replay and not call.layer.is_standard:
            is_unchanged = call.versions == list(map(version_of, floats_in((args, kwargs))))
            self._replays[call] = (
                ModuleReplay(call.layer.module, args, kwargs) if is_unchanged else None
            )
        if call.parent:
            call.parent.last_child = call
        elif self._replays:
            self._replay_culprit()

    def note(
        self, call: ModuleCall, name: str, tensor: Tensor, pending: Pending | None = None
    ) -> None:
        """`pending` is a summary of the tensor that is under way already."""
        if not self.is_on or (event := self._event(call, name, tensor, pending)) is None:
            return
        known = ready(event.pending)
        if event.first is None and not event.is_backward:
            if event.role == "output" or event.maker is None:
                self._measures.append(
                    Measure(call.layer, name, event.pending, event.maker is None, event.is_sample)
                )
            if known is not None and Damage.of(known) and event.maker:
                self._note_parameters(event.maker, on_cpu=True)
                self._replays.setdefault(event.maker)
        self._events.append(event)

    def note_inner(self, layer: Layer, output: Any) -> None:
        """Follows a linear layer's result in a closed block, whose norms could hide a spike."""
        if isinstance(output, Tensor):
            values = shards.readable(shards.local_part(output)[0])
            if values is not None:
                pending, is_sample = self._scan(layer, values)
                self._measures.append(Measure(layer, "output", pending, is_sample=is_sample))

    def note_parameters(self, call: ModuleCall) -> None:
        """Scans the call's parameters that are not on the CPU.

        On the CPU they can wait until a result is seen to be damaged. Elsewhere nothing is seen
        before the step ends, and by then the optimizer has changed them.
        """
        if self.is_on and not call.is_closed:
            self._note_parameters(call, on_cpu=False)

    def take_events(self) -> tuple[list[GuardEvent], list[Measure]]:
        taken, self._events, self._measures = (self._events, self._measures), [], []
        self._scanned.clear()
        self._replays.clear()
        self._is_output_spoilt, self._folded = False, (0, set())
        return taken

    def fold(self) -> None:
        """Bounds the memory of a step that has very many passes.

        It keeps each tensor's largest size, and the scans since the last fold if they show damage
        of a new kind.
        """
        events, measures = self._events, self._measures
        kept, kinds = self._folded
        new = events[kept:]
        levels = map(Damage.of, finish([event.pending for event in new]))
        found = {(event.key, level) for event, level in zip(new, levels, strict=True) if level}
        self.take_events()
        self._events = events[:kept] if found <= kinds else events
        self._measures = [measure for measure, _ in largest_measures(measures)]
        self._folded = len(self._events), kinds | found
        self.places.reset()

    def _last_outermost(self) -> ModuleCall | None:
        """Returns the outermost call that ended last in the forward pass that is under way."""
        last = self._events[-1] if self._events else None
        return last.call if last and last.is_final else None

    def _replay_culprit(self) -> None:
        """Replays the culprit once the model's output is spoilt, so that a healthy run never runs
        twice.
        """
        replays, self._replays = self._replays, {}
        known = [ready(event.pending) for event in self._events]
        if self._is_output_spoilt or any(summary is None for summary in known):
            return
        damage = [Damage.of(summary) for summary in known if summary is not None]
        culprit = find_culprit(self._events, damage, self.routine)
        if culprit and culprit.spoils_output:
            self._is_output_spoilt = True
            event = self._events[culprit.index]
            if event.role != "weight" and event.maker and (replay := replays.get(event.maker)):
                event.maker.operator = replay.find_operator()

    def _scan(self, maker: Layer | None, values: Tensor) -> tuple[Pending, bool]:
        """Returns the extremes, and whether they are only those of a large product's edges."""
        is_product = maker and maker.is_standard and maker.layout and maker.layout.data_axis == -1
        is_idle = self._blocks and not self._is_thorough
        if is_product and is_idle and (sample := sampled_extremes(values)):
            return sample, True
        return start_extremes(values), False

    def _note_parameters(self, call: ModuleCall, *, on_cpu: bool) -> None:
        for name, parameter in call.layer.state(of_children=call.is_closed):
            if parameter.is_cpu == on_cpu:
                label = "weight" if name == "weight" else f"weight.{name}"
                if (event := self._event(call, label, parameter, None)) is not None:
                    self._events.append(event)

    def _event(
        self, call: ModuleCall, name: str, tensor: Tensor, pending: Pending | None
    ) -> GuardEvent | None:
        values = shards.readable(shards.local_part(tensor)[0])
        if values is None:
            return None
        version, earlier = version_of(values), self._scanned.get(id(values))
        if earlier and earlier[0]() is values and earlier[1] == version >= 0:
            first = earlier[2]
            return GuardEvent(call, name, values.dtype, first.pending, first, first.is_sample)
        is_sample = False
        if pending is None:
            pending, is_sample = self._scan(call.layer if name == "output" else None, values)
        event = GuardEvent(call, name, values.dtype, pending, is_sample=is_sample)
        self._scanned[id(values)] = weakref.ref(values), version, event
        return event
