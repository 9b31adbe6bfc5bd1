"""Follows a step's damage back, through the calls that took it in, to the event where it began."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from numgap.training.nan.records import Damage, GuardEvent, ModuleCall

Routine = Mapping[tuple[str, str], Damage]
"""The damage that tensors had in steps which ended well."""


@dataclass(frozen=True)
class Culprit:
    index: int
    spoils_output: bool
    """If not, only gradients are lost, which may be a loss scaler's doing."""
    rival: GuardEvent | None = None
    """Other damage that the scans cannot rule out as the cause."""


def find_culprit(
    events: Sequence[GuardEvent], damage: Sequence[Damage], routine: Routine
) -> Culprit | None:
    """Returns None if the damage reaches neither the model's output nor a compiled gradient."""
    trail = _Trail(events, damage, routine)
    spoiled = next((i for i in trail.serious if events[i].is_final), None)
    if spoiled is not None:
        return trail.back_from(spoiled)
    return None if (lost := trail.first_lost_gradient()) is None else Culprit(lost, False)


class _Trail:
    def __init__(
        self, events: Sequence[GuardEvent], damage: Sequence[Damage], routine: Routine
    ) -> None:
        self._events, self._damage = events, damage
        self._new = [i for i, e in enumerate(events) if damage[i] > routine.get(e.key, Damage.NONE)]
        self.serious = [i for i in self._new if self._is_serious(i)]
        self._positions = {event: index for index, event in enumerate(events)}
        self._taken: dict[ModuleCall | None, list[int]] = defaultdict(list)
        """The damaged tensors that each call's own code was given."""
        for index, event in enumerate(events):
            if damage[index] and not event.is_backward:
                self._taken[event.call.parent if event.role == "output" else event.call].append(
                    index
                )

    def first_lost_gradient(self) -> int | None:
        """Returns the first damaged gradient that a linear layer in compiled code has shown."""
        return next((i for i in self._new if self._events[i].is_backward), None)

    def back_from(self, start: int) -> Culprit:
        visited, waiting, ends = {start}, [start], []
        while waiting:
            index = waiting.pop()
            causes = self._causes(index)
            ends += [] if causes else [index]
            waiting += set(causes) - visited
            visited.update(causes)
        return Culprit(min(ends), True, self._rival(min(ends), visited))

    def _causes(self, index: int) -> list[int]:
        event = self._events[index]
        if event.first is not None:
            return [self._positions[event.first]]
        if event.role == "weight":
            return []
        if event.call.is_compiled:
            return [i for i in self.serious if i < index and self._events[i].call.is_compiled]
        taken = [i for i in self._sources(event) if i < index and i in self._new]
        causes = [i for i in taken if self._is_serious(i) or self._is_operand(i, event)]
        # If a child's result is damaged, its own trail says whether the input is to blame.
        results = [i for i in causes if self._events[i].role == "output"]
        return results or causes

    def _sources(self, event: GuardEvent) -> list[int]:
        is_models_input = event.maker is None and not event.call.layer.name
        return [] if is_models_input else self._taken[event.maker]

    def _is_serious(self, index: int) -> bool:
        event = self._events[index]
        is_product = event.call.layer.is_standard and event.tensor == "output"
        return not event.is_backward and (self._damage[index] > Damage.MINUS_INF or is_product)

    def _is_operand(self, index: int, result: GuardEvent) -> bool:
        """Returns whether the tensor leads straight into the result.

        Negative infinities elsewhere are taken for a mask.
        """
        source = self._events[index]
        before = result.call.previous if result.role == "activation" else result.call.last_child
        if source.role == "output":
            return source.call is before
        return before is None and (source.tensor == "activation" or source.tensor == "weight")

    def _rival(self, index: int, visited: set[int]) -> GuardEvent | None:
        events, event = self._events, self._events[index]
        if event.role == "weight":
            return None
        later = sorted(i for i in visited if i > index and events[i].first is None)
        if event.maker is None and later:
            # Finite tensors came after the input, so the model may have filled it in.
            between = range(index, later[0])
            if any(events[i].role == "output" and not self._damage[i] for i in between):
                return events[later[0]]
        usual = [i for i in self._sources(event) if i < index and self._is_serious(i)]
        apart = [i for i in self.serious if i < index]
        return next((events[i] for i in usual + apart), None)
