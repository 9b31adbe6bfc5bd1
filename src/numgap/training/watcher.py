"""Ties the taps, the features, the guard and the outputs together, step by step."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from numgap.errors import InputError
from numgap.results.training.rows import FirstNan, Row, TrainingEvent
from numgap.storage.yaml_document import advice
from numgap.training.binding import unshown_tensors
from numgap.training.config.sections import Config
from numgap.training.inspection import inspect
from numgap.training.loop import hooks
from numgap.training.loop.following import StepFollower
from numgap.training.loop.kept_steps import StepKeeper
from numgap.training.loop.monitor import LoopMonitor, Message
from numgap.training.nan.guard import Guard
from numgap.training.outputs import LogOutputs
from numgap.training.plan import LayerPlan, SharedState
from numgap.training.readings import RankReadings, Readings, pooled_rows, weights_in
from numgap.training.taps.autograd_graph import is_in_backward
from numgap.training.taps.eager import Arguments, EagerTaps
from numgap.training.taps.installation import Installation

_MOST_ANNOUNCED, _MOST_KEPT = 3, 100
_PASSES_BETWEEN_FOLDS, _MOST_PASSES, _LONGEST_GRAPH = 100, 2000, 20_000


@dataclass
class WatcherParts:
    config: Config
    plans: Sequence[LayerPlan]
    run: SharedState
    guard: Guard
    monitor: LoopMonitor
    follower: StepFollower | None
    """None where a trainer is known to end the steps."""
    keeper: StepKeeper | None
    open_outputs: Callable[[], LogOutputs]
    announce: Callable[[FirstNan | TrainingEvent], None]


class _EndedStep(NamedTuple):
    """This rank's part of a step, before the ranks pool it."""

    step: int
    is_logged: bool
    is_shared: bool
    message: Message


class Watcher:
    """Made by `numgap.watch`. It watches until it is closed, or its `with` block ends."""

    first_nan: FirstNan | None
    """The report on the first NaN or infinity, once there is one."""
    events: list[TrainingEvent]
    """Each spike, NaN or other failure so far."""

    def __init__(self, parts: WatcherParts) -> None:
        self.first_nan, self.events = None, []
        self._config, self._plans, self._run = parts.config, parts.plans, parts.run
        self._guard, self._monitor, self._announce = parts.guard, parts.monitor, parts.announce
        self._follower, self._keeper = parts.follower, parts.keeper
        self._eager = EagerTaps(self._guard)
        self._installation = Installation(self._plans, self._eager)
        self._outputs = parts.open_outputs()
        self._counts: Counter[str] = Counter()
        self._is_closed = self._was_shown_tensor = self._awaits_backward = False
        self._passes = self._folded_at = 0
        self._followed: list[Row] | _EndedStep | None = None
        """The first step, once it has been ended for a loop that had not called `step()` yet."""
        self._eager.on_outermost_call = self._run.shielded(self._begin_call)
        self._monitor.on_pass, self._monitor.on_update = self._begin_backward, self._note_update
        self._hooks = contextlib.ExitStack()
        self._taps_keep = self._keeper is not None and not self._keeper.attach(self._hooks)
        if self._keeper and self._taps_keep:
            self._eager.on_outermost_result = self._run.shielded(self._keeper.end_call)
        self._begin_step(self._run.step)
        self._installation.attach()
        self._hooks.callback(self._installation.detach)
        hooks.listen(self._monitor)
        self._hooks.callback(hooks.stop_listening, self._monitor)

    def __enter__(self) -> Watcher:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Watcher of {len(self.layers)} layers, at step {self.current_step}>"

    @property
    def current_step(self) -> int:
        return self._run.step

    @property
    def layers(self) -> list[str]:
        """The layers that a feature or the recipe applies to."""
        plans = (plan for plan in self._plans if plan.inspectors or plan.is_simulated)
        return list(dict.fromkeys(plan.layer.name for plan in plans))

    @property
    def overflow_steps(self) -> list[int]:
        """The steps whose lost gradients were put down to a loss scaler."""
        return list(self._monitor.judge.overflow_steps)

    def step(self) -> list[Row]:
        """End the step: pool its statistics, log them and return them. Every rank must call it."""
        if self._is_closed:
            raise InputError("This watcher is closed. Call step() inside its `with` block.")
        self._follower = self._eager.before_next_pass = None
        if self._followed is None:
            return self._step()
        rows, self._followed = self._first_rows(), None
        if self._run.step > self._run.first_step + 1:
            self._stop_following()
        return rows

    def inspect(self, layer: str, name: str, tensor: Tensor) -> None:
        """Show the layer's features a tensor that no hook sees, under a name from the config."""
        plans = {key: p for p in self._plans for key in (p.layer.engine_name, p.layer.name)}
        if layer not in plans:
            raise InputError(f"No layer is named {layer!r}. {advice(layer, plans)}")
        self._was_shown_tensor = True
        inspect(plans[layer], name, tensor)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Record nothing, as for a validation pass. A simulated recipe stays on."""
        was_paused, self._run.is_paused = self._run.is_paused, True
        try:
            yield
        finally:
            self._run.is_paused = was_paused or self._is_closed

    def close(self) -> None:
        """Remove every hook. A step that was begun is ended, without waiting for other ranks."""
        if self._is_closed:
            return
        self._is_closed = True
        self._hooks.close()
        is_alone = len(self._run.ranks.members) == 1
        was_begun = bool(self._run.readings) or self._monitor.has_begun
        try:
            if isinstance(self._followed, _EndedStep):
                self._conclude(self._followed._replace(is_logged=False, is_shared=False))
            self._conclude(self._end_step(is_logged=is_alone, is_shared=False))
            if self.first_nan is None and (report := self._monitor.judge.last_word()):
                self._report(report, is_shared=True)
        finally:
            self._guard.is_on, self._run.is_paused = False, True
            self._outputs.close(self._run.step + (was_begun and is_alone))
        if self._follower and self._run.step > self._run.first_step + 1:
            self._run.warn("The watcher's step() was never called, so it followed the optimizer.")
        if self._run.step > self._run.first_step and is_alone:
            for complaint in unshown_tensors(self._plans, self._run, self._run.step - 1):
                self._run.warn(complaint)

    def _move_to(self, step: int) -> None:
        """Jumps to a step, for the stand-in for Transformer Engine. The recipe keeps its state."""
        if step != self._run.step:
            self._outputs.begin(step)
            if self._run.step == self._run.first_step:
                self._run.first_step = step
            self._begin_step(step)

    def _step(self) -> list[Row]:
        run = self._run
        had_run = self._passes or bool(run.readings)
        try:
            rows = self._conclude(self._end_whole_step())
        finally:
            self._begin_step(run.step + (self._follower.steps_taken if self._follower else 1))
        if run.step == run.first_step + 1 and had_run and not self._was_shown_tensor:
            for complaint in unshown_tensors(self._plans, run, run.first_step, only_unknown=True):
                # One rank that stopped alone would leave the others waiting.
                if not run.ranks.is_one_of_many:
                    raise InputError(complaint)
                run.warn(complaint)
        return rows

    def _begin_call(self, plan: LayerPlan, arguments: Arguments) -> None:
        self._passes += 1
        if self._keeper and self._taps_keep:
            self._keeper.begin_call(plan.layer, *arguments)
        # The calls of a long forward pass, as of an unrolled RNN, are needed in its backward pass.
        unfolded = self._passes - self._folded_at
        if unfolded >= (_LONGEST_GRAPH if self._awaits_backward else _PASSES_BETWEEN_FOLDS):
            self._folded_at = self._passes
            self._monitor.fold()
        self._awaits_backward |= torch.is_grad_enabled()
        if self._passes % _PASSES_BETWEEN_FOLDS == 0:
            self._run.readings.fold()
        if self._passes == _MOST_PASSES:
            self._run.warn(
                f"{_MOST_PASSES} passes have pooled into one step. Call the watcher's step() after "
                "each update, and put validation in its paused()."
            )

    def _begin_backward(self, roots: Sequence[Any]) -> None:
        if self._eager.before_next_pass:
            self._follow()
        self._awaits_backward = False
        if self._keeper:
            self._run.shielded(self._keeper.begin_backward)(roots)

    def _note_update(self, optimizer: Any) -> None:
        if (follower := self._follower) is None:
            return
        if not follower.note_update(optimizer):
            return
        if self._followed is not None and not is_in_backward():
            self._follow()
        else:
            # Only the next pass shows that the loop has not called step().
            self._eager.before_next_pass = self._follow

    def _follow(self) -> None:
        run, follower = self._run, self._follower
        if run.is_paused or is_in_backward():
            return
        self._eager.before_next_pass = None
        if follower is None or not follower.is_step_over():
            return
        if self._followed is not None:
            self._followed = self._first_rows()
            self._step()
        elif run.ranks.is_one_of_many:
            # This rank may run the pass alone, so the ranks meet only at the next update.
            self._followed = self._end_whole_step()
            self._begin_step(run.step + follower.steps_taken)
        else:
            self._followed = self._step()

    def _first_rows(self) -> list[Row]:
        first = self._followed
        return self._conclude(first) if isinstance(first, _EndedStep) else first or []

    def _stop_following(self) -> None:
        """The loop calls `step()` once for several updates, so those so far were its first step."""
        run, first = self._run, self._run.first_step
        self._step()
        self._outputs.begin(first + 1)
        self._begin_step(first + 1)
        for index, event in enumerate(self.events):
            self.events[index] = dataclasses.replace(event, step=first)
            if event.step > first and event.kind != "nonfinite":
                self._outputs.write_event(self.events[index])
        if self.first_nan and self.first_nan.step > first:
            self.first_nan = dataclasses.replace(self.first_nan, step=first)
            self._outputs.write_first_nan(self.first_nan, is_shared=True)
        run.warn(f"The first step() came after several updates. Step {first} shows only the first.")

    def _begin_step(self, step: int) -> None:
        run, guard, is_logged = self._run, self._guard, self._config.inspects_at(step)
        run.step, run.readings, self._passes, self._folded_at = step, Readings(), 0, 0
        self._awaits_backward = False
        self._eager.reset()
        guard.begin_step(is_logged or self._monitor.judge.is_wary)
        self._monitor.begin_step(is_logged)
        for part in filter(None, [self._follower, self._keeper]):
            part.begin_step()
        for plan in self._plans:
            plan.begin_step()
            plan.is_tapped = bool(plan.due) or guard.covers(plan.layer)
            plan.is_inner = guard.is_on and not plan.is_tapped

    def _end_whole_step(self) -> _EndedStep:
        is_logged = self._config.inspects_at(self._run.step)
        return self._end_step(is_logged, is_shared=is_logged or self._guard.is_on)

    def _end_step(self, is_logged: bool, is_shared: bool) -> _EndedStep:
        run = self._run
        message: Message = run.shielded(self._monitor.message)() or {}
        if is_logged:
            message["features"] = [run.ranks.first_peer, run.readings.settle()]
        return _EndedStep(run.step, is_logged, is_shared, message)

    def _conclude(self, ended: _EndedStep) -> list[Row]:
        run, ranks = self._run, self._run.ranks
        step, is_logged, is_shared, message = ended
        if is_logged and is_shared:
            self._add_outside_shards(message["features"][1])
        messages = {ranks.rank: message}
        if is_shared:
            messages = dict(zip(ranks.members, ranks.gathered(message), strict=True))
        parts = [
            RankReadings(rank if ranks.is_one_of_many else None, *each["features"])
            for rank, each in messages.items()
            if "features" in each
        ]
        rows = pooled_rows(step, parts, ranks.pools_weights)
        outcome = run.shielded(self._monitor.conclude)(step, messages, rows)
        if outcome and outcome.report:
            self._report(outcome.report, is_shared)
        for event in outcome.events if outcome else ():
            if self._admits(event):
                self._outputs.write_event(event)
        # One rank's part of a step would pass for the whole.
        of_loop = outcome.rows if outcome and len(messages) == len(ranks.members) else []
        returned = [*rows, *of_loop] if self._config.is_default else rows
        self._outputs.write(returned, [] if self._config.is_default else of_loop)
        self._outputs.end_step(step)
        return returned

    def _add_outside_shards(self, settled: dict[str, Any]) -> None:
        ranks = self._run.ranks
        if (peers := ranks.outside_peers) is not None:
            shards = dict(zip(peers.members, peers.gathered(weights_in(settled)), strict=True))
            inside = [rank for rank in shards if rank in ranks.members]
            if ranks.rank == inside[0]:
                settled["readings"] += [x for r in shards if r not in inside for x in shards[r]]

    def _report(self, report: FirstNan, is_shared: bool) -> None:
        self.first_nan = self.first_nan or report
        if self._admits(report.as_event(), report, is_own=not is_shared):
            self._outputs.write_first_nan(report, is_shared=is_shared)

    def _admits(
        self, event: TrainingEvent, report: FirstNan | None = None, *, is_own: bool = False
    ) -> bool:
        """Notes an event, and returns whether to store it. A failing run must fill no disk."""
        self._counts[event.kind] += 1
        count = self._counts[event.kind]
        if count > _MOST_KEPT:
            self._run.warn(f"Only the first {_MOST_KEPT} events of the kind {event.kind} are kept.")
            return False
        self.events.append(event)
        if count <= _MOST_ANNOUNCED and (self._run.ranks.is_leader or is_own):
            self._announce(report or event)
        is_late = isinstance(self._followed, _EndedStep)
        if self._keeper and event.kind in ("nonfinite", "spike") and not is_late:
            self._run.shielded(self._keeper.save)(event.kind)
        return True
