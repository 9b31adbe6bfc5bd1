"""The log folder and the sinks of one watcher. Once the run has begun, no failure here ends it."""

from __future__ import annotations

import contextlib
import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from numgap.errors import InputError, summarize
from numgap.numerics.float_formats import format_name
from numgap.results.training.log_writer import LogWriter
from numgap.results.training.rows import FirstNan, Row, TrainingEvent
from numgap.storage.full_disk import is_full
from numgap.training.loop.parameters import ModelParameters
from numgap.training.loop.restarts import is_resumed, sketches_of
from numgap.training.plan import SharedState
from numgap.training.sinks import Sink, check_sinks, open_sinks

_STEPS_BETWEEN_SKETCHES = 256
_log = logging.getLogger("numgap")
_last_watched: weakref.WeakValueDictionary[Path, nn.Module] = weakref.WeakValueDictionary()
"""The model that each folder was last written for, in this process."""


@dataclass
class RunFacts:
    """What a log records of its run."""

    simulated: list[str]
    versions: dict[str, str]
    finds_events: bool
    coverage: Callable[[], str | None]


class LogOutputs:
    """All ranks open them together."""

    def __init__(
        self,
        run: SharedState,
        choices: Sequence[object],
        parameters: ModelParameters,
        facts: RunFacts,
        start_step: int | None,
    ) -> None:
        self._run, self._parameters, self._facts = run, parameters, facts
        self._writer: LogWriter | None = None
        self._sinks: list[Sink] = []
        self._coverage: str | None = None
        self.first_step = start_step or 0
        ranks, problem = run.ranks, None
        try:
            self._open(choices, start_step)
        except InputError as error:
            problem = error
        # A rank that failed alone would leave the others waiting.
        states = ranks.gathered([self.first_step, problem and str(problem)])
        if message := next((message for _, message in states if message), None):
            for sink in self._sinks:
                self._close_sink(sink)
            for writer in self._writing():
                writer.abandon()
            raise problem or InputError(message)
        self.first_step = states[0][0] if start_step is None else start_step
        run.step = run.first_step = self.first_step
        self.begin(self.first_step)
        self._note_weights()

    def begin(self, step: int) -> None:
        facts = self._facts
        for writer in self._writing():
            with self._going_on():
                writer.begin(step, facts.simulated, facts.versions, facts.finds_events)

    def write(self, rows: Sequence[Row], only_stored: Sequence[Row] = ()) -> None:
        """The sinks get `rows`, and the log gets both."""
        for writer in self._writing() if rows or only_stored else ():
            with self._going_on():
                writer.write([*rows, *only_stored])
        for sink in list(self._sinks) if rows else ():
            try:
                sink.write(rows)
            except Exception as error:
                self._sinks.remove(sink)
                self._close_sink(sink)
                self._run.warn(f"A sink stops at step {rows[0].step}. {_cause(error)}")

    def end_step(self, step: int) -> None:
        """Records what shows only as the model runs."""
        run, count = self._run, step - self._run.first_step + 1
        if (coverage := self._facts.coverage()) != self._coverage:
            self._coverage = coverage
            if run.ranks.is_leader:
                _log.warning("numgap: %s", coverage)
        least_precise = max(run.dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=None)
        for writer in self._writing():
            with self._going_on():
                writer.describe(format_name(least_precise) if least_precise else None, coverage)
        # A run that is killed leaves its latest ones.
        if count.bit_count() == 1 or count % _STEPS_BETWEEN_SKETCHES == 0:
            self._note_weights()

    def write_event(self, event: TrainingEvent) -> None:
        for writer in self._writing():
            with self._going_on():
                writer.write_event(event)

    def write_first_nan(self, report: FirstNan, *, is_shared: bool) -> None:
        """A report that the leader may not have goes to a file of this rank's."""
        run = self._run
        with self._going_on():
            if self._writer:
                self._writer.write_first_nan(report)
            elif run.folder is not None and not is_shared and not run.ranks.is_leader:
                own = LogWriter(run.folder, run.ranks.rank)
                own.write_first_nan(report)
                own.close(report.step)

    def close(self, next_step: int) -> None:
        self._note_weights()
        for sink in self._sinks:
            self._close_sink(sink)
        for writer in self._writing():
            with self._going_on():
                self._writer = None
                writer.close(next_step)

    def _open(self, choices: Sequence[object], start_step: int | None) -> None:
        run, ranks = self._run, self._run.ranks
        check_sinks(choices, run.folder)
        try:
            if run.folder is not None and ranks.is_leader:
                self._writer = LogWriter(run.folder, ranks.rank)
                self._place_run(self._writer, run.folder, start_step)
            self._sinks = open_sinks(choices, run.folder, ranks.rank, ranks.is_leader)
        except InputError as error:
            if not is_full(error):
                raise
            self._stop(error)
            objects = [choice for choice in choices if not isinstance(choice, str)]
            self._sinks = open_sinks(objects, None, ranks.rank, ranks.is_leader)

    def _place_run(self, writer: LogWriter, folder: Path, start_step: int | None) -> None:
        """Finds the first step. A run that starts again moves the logged one out of its way."""
        model = self._parameters.models[0]
        is_same_model, _last_watched[folder] = _last_watched.get(folder) is model, model
        if not writer.has_run or start_step:
            return
        now = sketches_of(self._parameters)
        # A checkpoint would have given a lazy module its weights.
        is_lazy = any(nn.parameter.is_lazy(p.tensor) for p in self._parameters.current())
        if start_step is None and not is_lazy and is_resumed(now, *writer.weights, is_same_model):
            self.first_step = writer.next_step
            _log.warning(
                "numgap: %s holds a log, so this run goes on from step %d. Give start_step, or "
                "another log_dir, to start elsewhere.",
                folder,
                self.first_step,
            )
        else:
            advice = " To resume instead, load the checkpoint first, or give start_step."
            _log.warning(
                "numgap: This is a new run, so the log of the last one is now in %s.%s",
                writer.set_aside(),
                advice * (start_step is None),
            )

    def _note_weights(self) -> None:
        for writer in self._writing():
            with self._going_on():
                writer.note_weights(self._run.shielded(sketches_of)(self._parameters) or {})

    def _writing(self) -> list[LogWriter]:
        return [self._writer] if self._writer else []

    @contextlib.contextmanager
    def _going_on(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self._stop(error)

    def _stop(self, error: InputError) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.abandon()
        self._run.warn(f"The log stops at step {self._run.step}. {_cause(error)}")

    def _close_sink(self, sink: Sink) -> None:
        try:
            sink.close()
        except Exception as error:
            self._run.warn(f"A sink could not be closed. {_cause(error)}")


def _cause(error: Exception) -> str:
    cause = str(error) if isinstance(error, InputError) else f"It raised {summarize(error)}."
    return f"{cause} The training goes on."
