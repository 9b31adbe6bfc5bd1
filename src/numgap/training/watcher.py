"""Ties the taps, the features, the guard and the outputs together, step by step."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from numgap.errors import InputError
from numgap.results import strict_json
from numgap.results.training.rows import FirstNan, Row
from numgap.storage.yaml_document import advice
from numgap.training.config.sections import Config
from numgap.training.inspection import inspect
from numgap.training.nan.guard import Guard
from numgap.training.nan.verdict import NanJudge, Suspicion
from numgap.training.plan import LayerPlan, SharedState
from numgap.training.readings import RankReadings, Readings, pooled_rows, weights_in
from numgap.training.sinks import LogOutputs
from numgap.training.taps.eager import EagerTaps
from numgap.training.taps.installation import Installation


class Watcher:
    """Made by `numgap.watch`. It watches until it is closed, or its `with` block ends."""

    first_nan: FirstNan | None
    """The report, once there is one."""

    def __init__(
        self,
        config: Config,
        plans: Sequence[LayerPlan],
        run: SharedState,
        guard: Guard,
        verdict: NanJudge,
        open_outputs: Callable[[], LogOutputs],
        announce: Callable[[FirstNan], None],
    ) -> None:
        self.first_nan = None
        self._config, self._plans, self._run = config, plans, run
        self._verdict, self._announce = verdict, announce
        self._guard = guard
        self._eager = EagerTaps(self._guard)
        self._installation = Installation(plans, self._eager)
        self._outputs = open_outputs()
        self._is_closed = False
        self._begin_step(run.step)
        self._installation.attach()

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
        return [plan.layer.name for plan in self._plans if plan.inspectors or plan.is_simulated]

    @property
    def overflow_steps(self) -> list[int]:
        """The steps whose lost gradients were put down to a loss scaler."""
        return list(self._verdict.overflow_steps)

    def step(self) -> list[Row]:
        """End the step: pool its statistics, log them and return them. Every rank must call it."""
        if self._is_closed:
            raise InputError("This watcher is closed. Call step() inside its `with` block.")
        is_logged = self._config.inspects_at(self._run.step)
        try:
            return self._end_step(is_logged, is_shared=is_logged or self._guard.is_on)
        finally:
            self._begin_step(self._run.step + 1)

    def inspect(self, layer: str, name: str, tensor: Tensor) -> None:
        """Show the layer's features a tensor that no hook sees, under a name from the config."""
        plans = {key: p for p in self._plans for key in (p.layer.engine_name, p.layer.name)}
        if layer not in plans:
            raise InputError(f"No layer is named {layer!r}. {advice(layer, plans)}")
        inspect(plans[layer], name, tensor)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Record nothing, as for a validation pass. A simulated recipe stays on."""
        was_paused, self._run.is_paused = self._run.is_paused, True
        try:
            yield
        finally:
            self._run.is_paused = was_paused

    def close(self) -> None:
        """Remove every hook. A step that was begun is ended, without waiting for other ranks."""
        if self._is_closed:
            return
        self._is_closed = True
        self._installation.detach()
        is_alone = len(self._run.ranks.members) == 1
        was_begun = bool(self._run.readings)
        try:
            self._end_step(is_logged=is_alone, is_shared=False)
            if self._guard.is_on and (report := self._verdict.last_word()):
                self._report(report, is_shared=True)
        finally:
            self._guard.is_on, self._run.is_paused = False, True
            self._outputs.close(self._run.step + (was_begun and is_alone))

    def _move_to(self, step: int) -> None:
        """Jumps to a step, for the stand-in for Transformer Engine. The recipe keeps its state."""
        if step != self._run.step:
            self._outputs.begin(step)
            self._begin_step(step)

    def _begin_step(self, step: int) -> None:
        self._run.step, self._run.readings = step, Readings()
        self._eager.reset()
        self._guard.begin_step(self._config.inspects_at(step) or self._verdict.is_wary)
        for plan in self._plans:
            plan.begin_step()
            plan.is_tapped = bool(plan.due) or self._guard.covers(plan.layer)

    def _end_step(self, is_logged: bool, is_shared: bool) -> list[Row]:
        run, ranks, verdict = self._run, self._run.ranks, self._verdict
        rank = ranks.rank if ranks.is_one_of_many else None
        events = self._guard.take_events()
        suspicion = verdict.examine(run.step, events, rank)
        message: dict[str, Any] = {"suspicion": suspicion.to_data()} if suspicion else {}
        if is_logged:
            message |= {"rank": rank, "peer": ranks.first_peer, "settled": self._settled(is_shared)}
        messages = [m for m in (ranks.gathered(message or None) if is_shared else [message]) if m]
        parts = [RankReadings(m["rank"], m["peer"], m["settled"]) for m in messages if "peer" in m]
        rows = pooled_rows(run.step, parts, ranks.pools_weights)
        suspicions = [
            strict_json.structure(m["suspicion"], Suspicion) for m in messages if "suspicion" in m
        ]
        # A step in which nothing ran says nothing about a scaler's recovery.
        has_run = events or suspicions or (is_shared and len(ranks.members) > 1)
        is_open = self._guard.is_on and has_run
        if is_open and (report := verdict.conclude(suspicions, rows)):
            self._report(report, is_shared)
        self._outputs.write(rows)
        return rows

    def _settled(self, is_shared: bool) -> dict[str, Any]:
        ranks, settled = self._run.ranks, self._run.readings.settle()
        if ranks.outside_peers is not None and is_shared:
            peers = ranks.outside_peers
            shards = dict(zip(peers.members, peers.gathered(weights_in(settled)), strict=True))
            inside = [rank for rank in shards if rank in ranks.members]
            if ranks.rank == inside[0]:
                settled["readings"] += [x for r in shards if r not in inside for x in shards[r]]
        return settled

    def _report(self, report: FirstNan, is_shared: bool) -> None:
        self.first_nan, self._guard.is_on = report, False
        if self._run.ranks.is_leader or not is_shared:
            self._announce(report)
        self._outputs.write_first_nan(report, is_shared=is_shared)
