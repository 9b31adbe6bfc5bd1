"""Times a lowered program's nodes: from the user's dump, or from a few runs on this computer."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from numgap.devtools.etdump.clock import Clock
from numgap.devtools.etdump.link import Link
from numgap.devtools.etdump.recording import File, Recording
from numgap.devtools.profile.node_times import Pairing
from numgap.errors import InputError, TargetError
from numgap.formats.executorch.etrecord import Record
from numgap.results.delegation import Lowered, methods_of

_NOTABLE = 0.05
_WHICH_METHOD = "A dump does not name its method, and its runs fit {}. Name one with --method."


class Timer:
    def __init__(self, etdump: File | None, time_scale: str, method: str | None) -> None:
        self.clock = Clock(time_scale)
        if self.clock.unit != "ms":
            raise InputError("The report is in milliseconds, so it cannot use a dump in cycles.")
        if method is not None and etdump is None:
            raise InputError("--method names the method that a dump is of. Give the dump too.")
        self._etdump, self._method = etdump, method
        self._given = None if etdump is None else Recording(etdump)

    @property
    def note(self) -> str:
        if self._given is None:
            return "Nothing was timed. Give a dump of the program, with --etdump."
        return f"Times are medians from {self._given.name}."

    def links(self, record: Record) -> list[Link]:
        """Match the given dump's runs to a record's methods. The most frequent come last."""
        if self._etdump is None:
            return []
        found = Recording(self._etdump, record, method=self._method, trust=None).links
        if not any(len(own) == 1 for own in found.values()):
            names = [link.method.name for link in next(iter(found.values()), [])]
            raise InputError(_WHICH_METHOD.format(" or ".join(names) or "none"))
        sole = (own[0] for own in found.values() if len(own) == 1)
        return sorted(sole, key=lambda link: len(link.block.runs))

    def time(self, lowered: Lowered, run: Callable[[], Path] | None) -> None:
        """`run` runs the method `forward` and returns its dump."""
        if self._given is not None:
            self._use_given(lowered, self._given)
        elif run is not None:
            self._measure(lowered, run)
            return
        lowered.notes.append(self.note)

    def _use_given(self, lowered: Lowered, recording: Recording) -> None:
        methods = methods_of(lowered.nodes, lowered.partitions)
        if self._method is not None and self._method not in methods:
            raise InputError(
                f"There is no method {self._method!r}. Choose from: {', '.join(methods)}."
            )
        fitting = _fitting(lowered, recording, [self._method] if self._method else methods)
        if not fitting:
            raise InputError(
                f"No run in {recording.name} has the kernels of this program. Give a dump of the "
                "same build, with operators profiled."
            )
        if not (sole := [own[0] for own in fitting if len(own) == 1]):
            raise InputError(_WHICH_METHOD.format(" or ".join(p.method for p in fitting[0])))
        _add_times(lowered, sole, self.clock)

    def _measure(self, lowered: Lowered, run: Callable[[], Path]) -> None:
        try:
            recording = Recording(run())
        except TargetError as error:
            lowered.notes.append(f"Nothing was timed. {str(error).splitlines()[0]}")
            return
        runs = sum(len(block.runs) for block in recording.blocks if block.is_run)
        fitting = _fitting(lowered, recording, ["forward"])
        _add_times(lowered, [own[0] for own in fitting], Clock())
        lowered.notes.append(
            f"Times are medians of {runs} runs on this computer's CPU."
            if fitting
            else "Nothing was timed: the runtime's events do not fit the nodes."
        )


def _add_times(lowered: Lowered, pairings: list[Pairing], clock: Clock) -> None:
    unmatched = max((pairing.add_times(clock) for pairing in pairings), default=0.0)
    matched = sum(node.time_ms or 0 for node in lowered.nodes)
    if unmatched > _NOTABLE * (
        matched + sum(partition.time_ms or 0 for partition in lowered.partitions)
    ):
        lowered.notes.append(f"Another {unmatched:.3g} ms of a run could not be tied to any node.")


def _fitting(lowered: Lowered, recording: Recording, methods: list[str]) -> list[list[Pairing]]:
    """Return the pairings of each block that fits at all, the most frequent block last."""
    blocks = sorted(recording.blocks, key=lambda block: len(block.runs))
    tried = ([Pairing(lowered, method, block) for method in methods] for block in blocks)
    return [own for pairings in tried if (own := [p for p in pairings if p.fits()])]
