"""Times a lowered program's nodes: from the user's dump, or from a few runs on this computer."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from numgap.errors import InputError, TargetError
from numgap.pipeline.inspection import File, open_recording
from numgap.profiling.clock import Clock
from numgap.profiling.node_times import add_times
from numgap.profiling.recording import Recording
from numgap.results.delegation import Lowered


class Timer:
    def __init__(self, etdump: File | None, time_scale: str) -> None:
        self._clock = Clock(time_scale)
        if self._clock.unit != "ms":
            raise InputError("The report is in milliseconds, so it cannot use a dump in cycles.")
        self.etdump = etdump
        self._given = None if etdump is None else open_recording(etdump, None, None)

    def time(self, lowered: Lowered, run: Callable[[], Path] | None) -> None:
        """`run` runs the program and returns its dump."""
        if self._given is not None:
            if not add_times(lowered, self._given.blocks, self._clock):
                raise InputError(
                    f"No run in {self._given.name} has the kernels of exactly one method of this "
                    "program. Give a dump of the same build, with operators profiled."
                )
            lowered.notes.append(f"Times are medians from {self._given.name}.")
        elif run is None:
            lowered.notes.append("Nothing was timed. Give a dump of the program, with --etdump.")
        else:
            self._measure(lowered, run)

    def _measure(self, lowered: Lowered, run: Callable[[], Path]) -> None:
        try:
            recording = Recording(run())
        except TargetError as error:
            lowered.notes.append(f"Nothing was timed. {str(error).splitlines()[0]}")
            return
        runs = sum(len(block.runs) for block in recording.blocks if block.is_run)
        if add_times(lowered, recording.blocks, Clock(), "forward"):
            lowered.notes.append(f"Times are medians of {runs} runs on this computer's CPU.")
        else:
            lowered.notes.append("Nothing was timed: the runtime's events do not fit the nodes.")
