"""Notes the extremes of the tensors that pass between modules, on every step."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from numgap.numerics.statistics.passes import Pending, ready, start_extremes
from numgap.training import shards
from numgap.training.layers import Layer
from numgap.training.nan.culprit import find_culprit
from numgap.training.nan.records import Damage, GuardEvent, ModuleCall, call_site
from numgap.training.nan.replay import ModuleReplay
from numgap.training.taps.values import floats_in, version_of


class Guard:
    def __init__(self, blocks: Mapping[nn.Module, bool], *, is_on: bool, may_replay: bool) -> None:
        self.is_on, self._may_replay, self._blocks = is_on, may_replay, blocks
        self.routine: dict[tuple[str, str], Damage] = {}
        self._is_thorough = True
        self._events: list[GuardEvent] = []
        self._scanned: dict[int, tuple[weakref.ref[Tensor], int, GuardEvent]] = {}
        self._replays: dict[ModuleCall, ModuleReplay | None] = {}
        """For the calls of this pass whose own code is known to have handed on damage."""
        self._is_output_spoilt = False

    def begin_step(self, is_thorough: bool) -> None:
        """In a step that is not thorough, each block counts as one layer."""
        self._is_thorough = is_thorough

    def covers(self, layer: Layer) -> bool:
        is_outside = self._is_thorough or self._blocks.get(layer.host or layer.module, True)
        return self.is_on and is_outside

    def open_call(self, layer: Layer, parent: ModuleCall | None) -> ModuleCall:
        call = ModuleCall(layer, parent, call_site() if self.is_on else None)
        call.previous = parent.last_child if parent else self._last_outermost()
        call.is_closed = not self._is_thorough and self._blocks.get(layer.module, False)
        return call

    def close_call(self, call: ModuleCall, args: Any, kwargs: Any) -> None:
        if call in self._replays and self._may_replay and not call.layer.has_gemms:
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
        if event.is_backward:
            event.is_differentiable = torch.is_grad_enabled()
        elif known is not None and event.first is None and Damage.of(known) and event.maker:
            self._note_parameters(event.maker, on_cpu=True)
            self._replays.setdefault(event.maker)
        self._events.append(event)

    def note_parameters(self, call: ModuleCall) -> None:
        """Scans the call's parameters that are not on the CPU.

        On the CPU they can wait until a result is seen to be damaged. Elsewhere nothing is seen
        before the step ends, and by then the optimizer has changed them.
        """
        if self.is_on and not call.is_closed:
            self._note_parameters(call, on_cpu=False)

    def take_events(self) -> list[GuardEvent]:
        events, self._events = self._events, []
        self._scanned.clear()
        self._replays.clear()
        self._is_output_spoilt = False
        return events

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
            return GuardEvent(call, name, values.dtype, earlier[2].pending, earlier[2])
        event = GuardEvent(
            call, name, values.dtype, start_extremes(values) if pending is None else pending
        )
        self._scanned[id(values)] = weakref.ref(values), version, event
        return event
