"""The log folder and the sinks, which all ranks open together."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path

from numgap.errors import InputError
from numgap.results.training.log_folder import LogWriter
from numgap.results.training.rows import FirstNan, Row
from numgap.training.ranks import Ranks
from numgap.training.sinks import Sink, open_sinks


class LogOutputs:
    def __init__(
        self,
        folder: Path | None,
        choices: Sequence[object],
        ranks: Ranks,
        simulated: list[str],
        versions: dict[str, str],
    ) -> None:
        self._simulated, self._versions = simulated, versions
        self._folder, self._ranks = folder, ranks
        self._writer: LogWriter | None = None
        self._sinks: list[Sink] = []
        self.next_step = 0
        """After the last step that the log holds."""
        problem = None
        try:
            if folder is not None and ranks.is_leader:
                self._writer = LogWriter(folder, ranks.rank)
                self.next_step = self._writer.next_step
            self._sinks = open_sinks(choices, folder, ranks.rank, ranks.is_leader)
        except InputError as error:
            problem = error
        # A rank that failed alone would leave the others waiting.
        states = ranks.gathered([self.next_step, problem and str(problem)])
        self.next_step = states[0][0]
        if message := next((message for _, message in states if message), None):
            self.close(self.next_step)
            raise problem or InputError(message)

    def begin(self, step: int) -> None:
        if self._writer:
            self._writer.begin(step, self._simulated, self._versions)

    def write(self, rows: Sequence[Row]) -> None:
        if rows:
            for destination in filter(None, [self._writer, *self._sinks]):
                destination.write(rows)

    def write_first_nan(self, report: FirstNan, *, is_shared: bool) -> None:
        """A report that the leader may not have goes to a file of this rank's."""
        if self._writer:
            self._writer.write_first_nan(report)
        elif self._folder is not None and not is_shared:
            own = LogWriter(self._folder, self._ranks.rank)
            own.write_first_nan(report)
            own.close(report.step)

    def close(self, next_step: int) -> None:
        with contextlib.ExitStack() as stack:
            for sink in self._sinks:
                stack.callback(sink.close)
            if self._writer:
                self._writer.close(next_step)
