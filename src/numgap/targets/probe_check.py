"""Checks whether probes changed a program's outputs, and finds the probes that did."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor

from numgap.errors import TargetError
from numgap.ir.graph import as_output
from numgap.ir.trace import Trace
from numgap.matching.result import Matching, RawCall
from numgap.numerics.closeness import output_snr
from numgap.numerics.metrics import identical

P = TypeVar("P")
T = TypeVar("T")
RunOutputs = Sequence[list[Any]]

_MOST_PROBED_RUNS = 40


def check_probes(probed: Trace, plain: RunOutputs, tolerance_db: float | None = None) -> bool:
    """Give the probed run's trace the plain run's outputs, and return whether they were the same.

    If not, the trace also keeps its own outputs and their SNR against the plain ones. It stays
    faithful only if that reaches `tolerance_db`; None tolerates no difference.
    """
    seen = [call.outputs for call in probed.calls]
    if same_outputs(plain, seen):
        return True
    probed.probe_snr_db = _snr(plain, seen)
    probed.faithful &= tolerance_db is not None and probed.probe_snr_db >= tolerance_db
    for call, outputs in zip(probed.calls, plain, strict=True):
        call.outputs, call.probed_outputs = outputs, call.probed_outputs or call.outputs
    return False


def observe_in_passes(
    matching: Matching[P],
    passes: Sequence[list[P]],
    plain: RunOutputs,
    run: Callable[[list[P] | None], list[RawCall[P]]],
    decode: Callable[[P, Tensor], Tensor],
) -> Trace:
    """Observe a program whose probes must not change a bit of its outputs, and drop those that do.

    `run` runs it with the probes of one pass, or for None as it ships, which gave `plain`.
    """
    seen: list[RawCall[P]] = [RawCall(outputs, {}) for outputs in plain]
    repeated: RunOutputs = plain

    def attempt(probes: list[P], *, if_harmless: bool = True) -> list[RawCall[P]] | None:
        try:
            calls = run(probes)
        except TargetError:
            return None
        return calls if not if_harmless or same_outputs(plain, _outputs(calls)) else None

    for probes in passes:
        calls = attempt(probes, if_harmless=False)
        if calls is None or not same_outputs(plain, _outputs(calls)):
            if calls is not None and repeated is plain:
                again = _outputs(run(None))
                repeated = plain if same_outputs(plain, again) else again
            if calls is None or repeated is plain:
                can_agree = same_outputs(plain, _outputs(run([])))
                calls = harmless_probes(probes, attempt, _MOST_PROBED_RUNS * can_agree)[1]
        if calls is not None:
            pairs = zip(seen, calls, strict=True)
            seen = [RawCall(new.outputs, {**old.tensors, **new.tensors}) for old, new in pairs]
    trace = matching.trace(seen, decode)
    trace.unmatched += [
        f"{name}: not observed, since its probe could not be shown harmless"
        for name in matching.probes
        if name not in trace.calls[0].tensors
    ]
    check_probes(trace, plain)
    if repeated is not plain:
        trace.mark_unrepeatable(_snr(plain, repeated))
    return trace


def split_into_passes(sizes: Mapping[P, int], megabytes: float) -> list[list[P]]:
    """Group probes in order, so that a group's bytes fit the limit unless it has only one."""
    passes: list[list[P]] = []
    room = 0.0
    for probe, size in sizes.items():
        if size > room or not passes:
            passes.append([])
            room = megabytes * 2**20
        passes[-1].append(probe)
        room -= size
    return passes


def harmless_probes(
    names: Sequence[P],
    attempt: Callable[[list[P]], T | None],
    most_attempts: int,
    kind_of: Callable[[P], Hashable] = lambda name: name,
) -> tuple[list[P], T | None]:
    """Bisect the probes, and return the largest harmless set found with what `attempt` gave for it.

    `names` are in execution order and together do harm, for which `attempt` returns None.
    Probes of the same kind as a harmful one are given up with it: layers repeat their fusions.
    """
    kept: list[P] = []
    result: T | None = None
    left = most_attempts

    def is_harmless(further: list[P]) -> bool:
        nonlocal left, result
        left -= 1
        found = attempt([*kept, *further])
        result = result if found is None else found
        return found is not None

    rest, follows_harm = list(names), False
    while rest and left > 0:
        harmless, harmful = 0, len(rest)
        while harmful - harmless > 1 and left > 0:
            # A fusion's inner tensors lie side by side.
            middle = 1 if follows_harm else (harmless + harmful) // 2
            follows_harm = False
            if is_harmless(rest[:middle]):
                harmless = middle
            else:
                harmful = middle
        kept += rest[:harmless]
        given_up = kind_of(rest[harmful - 1])
        rest, follows_harm = [name for name in rest[harmful:] if kind_of(name) != given_up], True
        if rest and left > 0 and is_harmless(rest):
            return [*kept, *rest], result
    return kept, result


def same_outputs(first: RunOutputs, second: RunOutputs) -> bool:
    return all(
        identical(a, b) if isinstance(a, Tensor) else a == b or (a != a and b != b)
        for one, other in zip(first, second, strict=True)
        for a, b in zip(one, other, strict=True)
    )


def _outputs(calls: Sequence[RawCall[P]]) -> RunOutputs:
    return [call.outputs for call in calls]


def _snr(first: RunOutputs, second: RunOutputs) -> float:
    return output_snr(*([list(map(as_output, call)) for call in run] for run in (first, second)))
