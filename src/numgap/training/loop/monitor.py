"""Gathers what a step shows apart from the features' rows, and turns it into rows and events."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from numgap.results import strict_json
from numgap.results.training.rows import (
    BACKWARD,
    GRAD,
    LOSS,
    LOSS_SCALE,
    RATE,
    FirstNan,
    Row,
    TrainingEvent,
)
from numgap.results.training.spikes import Size, SpikeFinder
from numgap.training.loop.losses import LossReader
from numgap.training.loop.lost_updates import LostUpdates
from numgap.training.loop.parameters import ModelParameters, finished, local_values
from numgap.training.loop.replicas import ReplicaCheck
from numgap.training.loop.updates import Update, UpdateWatch, update_rows
from numgap.training.nan.backward import BackwardPass
from numgap.training.nan.guard import Guard
from numgap.training.nan.history import History
from numgap.training.nan.records import GuardEvent, Measure, largest_measures
from numgap.training.nan.suspicion import StepExaminer, StepRecords, Suspicion
from numgap.training.nan.verdict import NanJudge
from numgap.training.plan import LayerPlan, SharedState
from numgap.training.readings import RankReadings, as_floats, pooled_rows
from numgap.training.taps.autograd_graph import is_in_backward
from numgap.training.taps.compiled import has_compiled_autograd
from numgap.training.vocabulary import numbered

Message = dict[str, Any]
"""One rank's part of a step, as JSON data."""


@dataclass
class StepOutcome:
    rows: list[Row] = field(default_factory=list)
    events: list[TrainingEvent] = field(default_factory=list)
    report: FirstNan | None = None


class LoopMonitor:
    """It listens to the process's hooks. Nothing that goes wrong in it reaches the training."""

    def __init__(
        self,
        parameters: ModelParameters,
        plans: Sequence[LayerPlan],
        run: SharedState,
        guard: Guard,
        scaler: Any,
        *,
        may_wait: bool,
    ) -> None:
        """`may_wait` lets it wait for a device before each backward pass, to look at the loss."""
        self._parameters, self._run, self._guard = parameters, run, guard
        self._may_wait, self._is_logged, self._last_passes = may_wait, False, 0
        self.places = guard.places if guard.is_on else None
        self._history = History()
        self.judge = NanJudge(scaler, self._history)
        self._examiner = StepExaminer(guard, parameters, self._history)
        self._losses, self._updates = LossReader(), UpdateWatch(parameters, plans, run)
        self._spikes, self._lost = SpikeFinder(), LostUpdates()
        self._replicas = ReplicaCheck(parameters, run.ranks)
        self._passes: list[BackwardPass] = []
        self._running: list[BackwardPass] = []
        self.on_pass: Callable[[Sequence[Any]], None] = lambda roots: None
        """Called before each outermost backward pass."""
        self.on_update: Callable[[Any], None] = lambda optimizer: None
        """Called after each update with its optimizer, and with None when a scaler updates."""

    @property
    def has_begun(self) -> bool:
        return bool(self._losses.step.passes or self._updates.step.updates)

    def begin_step(self, is_logged: bool) -> None:
        self._is_logged = self._updates.is_logged = is_logged
        self._updates.is_scanned = self._guard.is_on
        self._guard.is_failing = self.judge.is_fatal

    def backward_pass(self, roots: Sequence[Any], accumulates: bool) -> contextlib.ExitStack[Any]:
        stack = contextlib.ExitStack()
        if not self._run.is_paused:
            if not is_in_backward():
                self.on_pass([root for root in roots if isinstance(root, Tensor)])
            self._run.shielded(self._begin_pass)(stack, roots, accumulates)
        return stack

    def before_update(self, optimizer: Any) -> None:
        if not self._run.is_paused:
            self._run.shielded(self._before_update)(optimizer)

    def after_update(self, optimizer: Any) -> None:
        if self._run.is_paused:
            return
        is_own = self._run.shielded(self._updates.after)(optimizer)
        if is_own or (self._losses.step.passes and not self._updates.is_updating):
            self.on_update(optimizer)

    def gradients_clipped(self, parameters: Sequence[Tensor], limit: float, norm: Any) -> None:
        if self._guard.is_on and not self._run.is_paused:
            self._run.shielded(self._updates.note_clipping)(parameters, limit, norm)

    def loss_scaled(self, scaler: Any, loss: Any, scaled: Any) -> None:
        self.judge.seen_scalers.add(scaler)
        self._run.shielded(self._losses.note_scaling)(scaler, loss, scaled)

    def scaler_updated(self, scaler: Any) -> None:
        self.judge.seen_scalers.add(scaler)
        if self._losses.step.passes and scaler.is_enabled():
            self.on_update(None)

    def fold(self) -> None:
        """Bounds the memory of a step that has very many passes."""
        self._guard.fold()
        self._passes = [each for each in self._passes if each.culprit()][:1]
        self._losses.fold()

    def message(self) -> Message:
        """Ends the step on this rank."""
        run, losses = self._run, self._losses.take()
        step = self._updates.take(had_backward=losses.passes > 0)
        seen = StepRecords(*self._guard.take_events(), self._passes, losses, step.updates)
        self._passes = []
        message: Message = {}
        rates = as_floats(step.rates)
        if losses.passes or rates:
            # The log has the split of each logged step, and each change in it.
            is_news = self._is_logged or losses.passes != self._last_passes
            self._last_passes = losses.passes
            loop = [losses.passes * is_news, losses.total, losses.scale, rates]
            message["loop"] = [run.ranks.first_peer, *loop]
        if step.readings:
            message["optimizer"] = [run.ranks.first_peer, step.readings.settle()]
        if self._guard.is_on and (seen.events or seen.passes or seen.updates):
            message["ran"] = True
            run.dtypes.update(event.dtype for event in seen.events if event.role == "output")
            message |= self._findings(seen, max(rates, default=None))
        return message

    def conclude(
        self, step: int, messages: dict[int, Message], logged: Sequence[Row]
    ) -> StepOutcome:
        """Takes each rank's message, and the rows that the features have logged."""
        outcome, has_ranks = StepOutcome(), self._run.ranks.is_one_of_many
        parts = [
            RankReadings(rank if has_ranks else None, *message["optimizer"])
            for rank, message in messages.items()
            if "optimizer" in message
        ]
        rows = [*_loop_rows(step, messages), *update_rows(pooled_rows(step, parts))]
        for rank, message in messages.items():
            for layer, tensor, value in message.get("sizes", ()):
                rows.append(
                    Row(step, layer, tensor, "cur_amax", value, rank if has_ranks else None)
                )
            for event in (TrainingEvent(*fields) for fields in message.get("events", ())):
                if all(event.kind != other.kind for other in outcome.events):
                    on = f" It was seen on rank {rank}." * has_ranks
                    outcome.events.append(
                        dataclasses.replace(event, explanation=event.explanation + on)
                    )
        taken = {(row.layer, row.tensor, row.stat) for row in logged} if rows else ()
        outcome.rows = [row for row in rows if (row.layer, row.tensor, row.stat) not in taken]
        replicas = {rank: m["replicas"] for rank, m in messages.items() if "replicas" in m}
        outcome.events += filter(None, [self._replicas.event(step, replicas)])
        # A step in which nothing ran says nothing about a scaler's recovery.
        if any("ran" in message for message in messages.values()):
            self._history.add_logged([*logged, *outcome.rows])
            suspicions = (m["suspicion"] for m in messages.values() if "suspicion" in m)
            outcome.report = self.judge.conclude(
                [strict_json.structure(data, Suspicion) for data in suspicions]
            )
        return outcome

    def _begin_pass(
        self, stack: contextlib.ExitStack[Any], roots: Sequence[Any], accumulates: bool
    ) -> None:
        guard, is_inner = self._guard, is_in_backward()
        tensors = [root for root in roots if isinstance(root, Tensor)]
        if not (guard.is_on or self._is_logged) or any(local_values(x) is None for x in tensors):
            return
        nodes = [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
        scan = BackwardPass(nodes, guard.places.here(), guard.position, accumulates)
        if not (self._running if is_inner else self._is_models(scan)):
            return
        is_wary = self.judge.is_wary
        if accumulates and not is_inner and not self._updates.is_updating:
            self._updates.note_backward()
            self._losses.read(tensors, scan.places, may_wait=self._may_wait or is_wary)
        if has_compiled_autograd():
            self._run.warn("Compiled autograd hides the backward pass, so only `.grad` is watched.")
        elif guard.is_on:
            if not is_inner:
                # Other passes and other ranks add to the gradients too.
                is_alone = self._losses.step.passes == 1 and not self._run.ranks.is_one_of_many
                vouch = self._run.shielded(self._updates.vouch_for_gradients)
                stack.callback(lambda: vouch(is_alone and accumulates and scan.is_sound))
            (self._running[-1].unplaced if is_inner else self._passes).append(scan)
            stack.enter_context(
                scan.scanning(self._run.shielded, is_wary=is_wary, is_alert=guard.is_alarmed)
            )
            self._running.append(scan)
            stack.callback(self._running.pop)

    def _is_models(self, scan: BackwardPass) -> bool:
        """Returns whether the pass runs through this model, as another model's loss need not."""
        last = scan.places.spans[-1].numbers if scan.places.spans else range(0)
        if any(node._sequence_nr() in last for node in scan.nodes):
            return True
        return bool(self._parameters.among(scan.leaves())) or any(
            scan.places.owner(node._sequence_nr()) for node in scan.nodes
        )

    def _before_update(self, optimizer: Any) -> None:
        if (update := self._updates.before(optimizer)) and self._guard.is_on:
            self._lost.before(update)
            self._replicas.before_update()

    def _findings(self, seen: StepRecords, rate: float | None) -> Message:
        run, judge, message = self._run, self.judge, Message()
        if suspicion := self._examiner.examine(run.step, seen, judge.has_own_scaler):
            suspicion.report.rank = run.ranks.rank if run.ranks.is_one_of_many else None
            suspicion.loss_scale = judge.loss_scale()
            message["suspicion"] = json.loads(strict_json.dumps(suspicion))
        events = [self._lost.event(run.step, update) for update in seen.updates]
        # Where no optimizer has run, the gradients may still carry a loss scale.
        updates = [u for u in seen.updates if u.optimizer is not None or not seen.losses.scale]
        # A scaler of the user's own is in the loss, and its changes are no spikes.
        loss = None if judge.has_own_scaler else seen.losses.total
        sizes = _sizes(seen.measures), loss, _gradient_sizes(updates)
        if spike := self._spikes.observe(run.step, *sizes, seen.losses.passes, rate):
            events.append(_at_first_layer(spike[0], spike[1], seen.events))
            message["sizes"] = [[s.layer, s.tensor, s.value] for s in spike[1] if not s.is_sample]
        if any(events):
            message["events"] = [dataclasses.astuple(event) for event in events if event]
        if replicas := self._replicas.message(run.step, self._is_logged):
            message["replicas"] = replicas
        return message


def _loop_rows(step: int, messages: dict[int, Message]) -> Iterator[Row]:
    """Tensor-parallel peers have the same loss, and data-parallel ranks' losses average."""
    loops = {m["loop"][0]: m["loop"][1:] for m in reversed(messages.values()) if "loop" in m}
    if not loops:
        return
    passes, _, scale, rates = loops[min(loops)]
    if losses := [loss for _, loss, _, _ in loops.values() if loss is not None]:
        mean = statistics.fmean(losses) if all(map(math.isfinite, losses)) else sum(losses)
        yield Row(step, "", LOSS, "value", mean)
    yield from [Row(step, "", LOSS_SCALE, "value", scale)] if scale else ()
    yield from (Row(step, "", numbered(RATE, n), "value", x) for n, x in enumerate(rates))
    if passes:
        yield Row(step, "", BACKWARD, "passes", float(passes))
        yield Row(step, "", BACKWARD, "replicas", float(len(loops)))


def _sizes(measures: Sequence[Measure]) -> list[Size]:
    return [
        Size(m.layer.name, m.tensor, value, m.is_input, m.is_sample)
        for m, value in largest_measures(measures)
    ]


def _gradient_sizes(updates: Sequence[Update]) -> list[Size]:
    """Returns them as they were before clipping, which would hide every spike."""
    sizes = {}
    for update in updates:
        shrunk = update.clipping()
        for p, summary in finished(update.gradients).items():
            value = max(summary.max, -summary.min) * shrunk.get(id(p.tensor), 1)
            sizes[p] = Size(p.layer, p.label(GRAD), value, is_sample=p in update.sampled)
    return [*sizes.values()] if all(math.isfinite(s.value) for s in sizes.values()) else []


def _at_first_layer(
    event: TrainingEvent, sizes: Sequence[Size], events: Sequence[GuardEvent]
) -> TrainingEvent:
    """Gives a spike in the model's input to the layer that took that input as it was."""
    layer = next((size.layer for size in sizes if not size.is_input), None)
    for each in events if sizes and sizes[0].is_input else ():
        if each.first and each.first.key == (event.layer, event.tensor) and each.key[0] == layer:
            return dataclasses.replace(event, layer=each.key[0], tensor=each.tensor)
    return event
