"""Notes the extremes of the tensors that pass between modules, on every step."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from numgap.numerics.statistics.passes import Pending, ready, start_extremes
from numgap.training import shards
from numgap.training.layers import Layer
from numgap.training.nan.records import Call, Damage, Event, call_site
from numgap.training.nan.replay import find_operator

_MOST_REPLAYS = 3


class Guard:
    def __init__(self, blocks: Mapping[nn.Module, bool], *, is_on: bool, may_replay: bool) -> None:
        self.is_on, self._may_replay, self._blocks = is_on, may_replay, blocks
        self._is_thorough = True
        self._events: list[Event] = []
        self._scanned: dict[int, tuple[weakref.ref[Tensor], int, Pending]] = {}
        self._first: Event | None = None
        """The step's first forward tensor that is known to hold a NaN or +inf."""
        self._replayed: dict[Layer, int] = {}

    def begin_step(self, is_thorough: bool) -> None:
        """In a step that is not thorough, each block counts as one layer."""
        self._is_thorough = is_thorough

    def covers(self, layer: Layer) -> bool:
        return self.is_on and (
            self._is_thorough or self._blocks.get(layer.host or layer.module, True)
        )

    def open_call(self, layer: Layer, parent: Call | None) -> Call:
        call = Call(
            layer, parent, call_site() if self.is_on else None, parent and parent.last_child
        )
        call.is_closed = not self._is_thorough and self._blocks.get(layer.module, False)
        return call

    def close_call(self, call: Call) -> None:
        if call.parent:
            call.parent.last_child = call

    def note(self, call: Call, name: str, tensor: Tensor, pending: Pending | None = None) -> None:
        """`pending` is a summary of the tensor that is under way already."""
        if not self.is_on or (event := self._event(call, name, tensor, pending)) is None:
            return
        known = ready(event.pending)
        damage = known is not None and not event.is_repeat and Damage.of(known)
        if damage and not event.is_backward:
            if event.maker is not None:
                self._note_parameters(event.maker, on_cpu=True)
            if damage > Damage.MINUS_INF and self._first is None:
                self._first = event
        self._events.append(event)

    def note_parameters(self, call: Call) -> None:
        """On the CPU they can wait until a result is seen to be damaged. Elsewhere nothing is
        seen before the step ends, and by then the optimizer has changed them."""
        if self.is_on and not call.is_closed:
            self._note_parameters(call, on_cpu=False)

    def look_inside(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """After a call, while its inputs still exist."""
        is_suspect = self._first is not None and self._first.maker is call
        if is_suspect and self._may_replay and not call.layer.has_gemms:
            # A module whose NaN is harmless is a suspect on every step.
            tries = self._replayed[call.layer] = self._replayed.get(call.layer, 0) + 1
            if tries <= _MOST_REPLAYS:
                call.operator = find_operator(call.layer.module, args, kwargs)

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        self._scanned.clear()
        self._first = None
        return events

    def _note_parameters(self, call: Call, *, on_cpu: bool) -> None:
        for name, parameter in call.layer.parameters(of_children=call.is_closed):
            if parameter.is_cpu == on_cpu:
                label = "weight" if name == "weight" else f"weight.{name}"
                if (event := self._event(call, label, parameter, None)) is not None:
                    self._events.append(event)

    def _event(
        self, call: Call, name: str, tensor: Tensor, pending: Pending | None
    ) -> Event | None:
        values = shards.readable(shards.local_part(tensor)[0])
        if values is None:
            return None
        # Without a version counter there is no telling whether it has changed.
        version = -1 if values.is_inference() else values._version
        earlier = self._scanned.get(id(values))
        if earlier and earlier[0]() is values and earlier[1] == version >= 0:
            return Event(call, name, values.dtype, earlier[2], is_repeat=True)
        pending = start_extremes(values) if pending is None else pending
        self._scanned[id(values)] = weakref.ref(values), version, pending
        return Event(call, name, values.dtype, pending)
