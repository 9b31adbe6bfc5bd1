"""Finds where two training runs part. Within a step, a log's order is that of execution."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from numgap.errors import InputError
from numgap.results.training.log import TrainingLog, histogram_of, load_log
from numgap.results.training.log_diff import (
    DEFAULT_RTOL,
    FORMAT,
    TOLERANCES,
    Difference,
    DiffSide,
    LogDiff,
)
from numgap.results.training.rows import GRAD, LOSS, Row, role_of
from numgap.training.logs.set_aside import SetAside

_MOST_FOLLOWING = 5
_SMALL_GAP, _DRIFTING_STEPS = 10, 10
_ROUNDING = (
    "The gap is small. Rounding grows this far in any two runs that are not the same in every bit, "
    "so it need be no mistake."
)
# A tensor's size, best first.
_SIZES = (("std", "rms"), ("cur_amax", "max", "min"))
_SIGNED = ("mean", "min", "max")
_OF_VALUES = (*_SIGNED, "std", "rms", "cur_amax", "l1_norm", "l2_norm", "kurtosis")
# The smallest magnitude or a rounded scale decides these, so one rounding can move them far.
_JUMPY = ("dynamic_range", "scale_inv_")

_Tensor = tuple[str, str, int | None]
_Series = tuple[str, str, str, int | None]
_RowPair = tuple[Row, Row]


@dataclass(frozen=True)
class _Judged:
    difference: Difference
    parts: bool
    doubt: str | None = None


def diff_logs(
    first: TrainingLog | str | os.PathLike[str],
    second: TrainingLog | str | os.PathLike[str],
    *,
    rtol: float | None = None,
) -> LogDiff:
    """Name the first step, layer, tensor and statistic at which two logs differ by over `rtol`.

    By default `rtol` suits the less precise of the two runs' formats.
    """
    if rtol is not None and not 0 <= rtol < math.inf:
        raise InputError(f"The tolerance {rtol} cannot be used. Give 0 or more, such as 1e-3.")
    logs = [log if isinstance(log, TrainingLog) else load_log(log) for log in (first, second)]
    if rtol is None:
        rtol = max(TOLERANCES.get(log.dtype or "", DEFAULT_RTOL) for log in logs)
    ours, theirs = map(_by_step, logs)
    apart = SetAside(rtol)
    steps: list[int] = []
    compared: Counter[_Series] = Counter()
    inexact: Difference | None = None
    excused: Difference | None = None
    partings: dict[_Tensor, _Judged] = {}
    unmatched, judged_rows = [len(log.rows) for log in logs], 0
    for step in sorted(ours.keys() & theirs.keys()):
        rows = _with_empty_bins(ours[step], theirs[step])
        others = _with_empty_bins(theirs[step], ours[step])
        unmatched[0] += len(rows) - len(ours[step])
        unmatched[1] += len(others) - len(theirs[step])
        paired = _paired(rows, others)
        compared.update(_series(row) for row, _ in paired)
        for side in (0, 1):
            unmatched[side] -= len({id(pair[side]) for pair in paired})
        if pairs := apart.comparable(paired, rows, others, has_parted=bool(partings)):
            steps.append(step)
        judged_rows += len(pairs)
        for tensor, judged in _differences(pairs, rtol) if len(partings) <= _MOST_FOLLOWING else ():
            inexact = inexact or judged.difference
            if judged.parts:
                partings.setdefault(tensor, judged)
            elif judged.difference.gap > rtol and not partings:
                excused = excused or judged.difference
    if not steps:
        raise InputError(_nothing_in_common(logs, ours.keys().isdisjoint(theirs)))

    found = list(partings.values())
    parting = found[0].difference if found else None
    agreeing = max((s for s in steps if parting is None or s < parting.step), default=None)
    sides = [_side(log, steps, compared, n) for log, n in zip(logs, unmatched, strict=True)]
    explanation = [
        _explanation(parting, agreeing, inexact or (None if parting else apart.first_inexact))
    ]
    if parting and inexact:
        drift = sum(inexact.step <= step < parting.step for step in steps)
        dtypes = {log.dtype for log in logs if log.dtype}
        may_be_rounding = parting.gap < _SMALL_GAP * rtol and (
            drift >= _DRIFTING_STEPS or (drift > 0 and len(dtypes) > 1)
        )
        if earlier := apart.optimizer_before(parting):
            explanation += [_cause(parting) * (role_of(parting.tensor) != GRAD), earlier]
        else:
            explanation.append(_ROUNDING if may_be_rounding else _cause(parting))
    return LogDiff(
        format=FORMAT,
        rtol=rtol,
        parting=parting,
        following=[judged.difference for judged in found[1 : 1 + _MOST_FOLLOWING]],
        last_agreeing_step=agreeing,
        first_inexact=inexact or apart.first_inexact,
        explanation=" ".join(filter(None, explanation)),
        notes=[*_notes(logs, found[0].doubt if found else None, excused), *apart.notes(parting)],
        compared_steps=len(steps),
        compared_rows=judged_rows,
        first=sides[0],
        second=sides[1],
    )


def _by_step(log: TrainingLog) -> dict[int, list[Row]]:
    steps: dict[int, list[Row]] = {}
    for row in log.rows:
        steps.setdefault(row.step, []).append(row)
    return steps


def _series(row: Row) -> _Series:
    return row.layer, row.tensor, row.stat, row.rank


def _with_empty_bins(rows: list[Row], others: list[Row]) -> list[Row]:
    """Adds a zero for each bin that only the other log's histogram has."""
    bins = {_series(row) for row in rows if histogram_of(row.stat)}
    if not bins:
        return rows
    missing: dict[tuple[object, ...], list[Row]] = {}
    for row in others:
        if (name := histogram_of(row.stat)) and _series(row) not in bins:
            empty = replace(row, value=0.0)
            missing.setdefault((row.layer, row.tensor, name, row.rank), []).append(empty)
    filled = []
    for row in rows:
        filled += [row, *missing.pop((row.layer, row.tensor, histogram_of(row.stat), row.rank), ())]
    return filled


def _paired(rows: list[Row], others: list[Row]) -> list[_RowPair]:
    """Pairs the rows of two logs.

    A series that a feature logs several times in a step is paired in turn.
    """
    waiting: dict[_Series, list[Row]] = {}
    for other in reversed(others):
        waiting.setdefault(_series(other), []).append(other)
    # Where replicas have come apart, each rank has a row, to set against the other run's one.
    of_ranks: dict[_Series, list[Row]] = {}
    for other in (o for o in others if role_of(o.tensor) in ("weight", GRAD)):
        of_ranks.setdefault((*_series(other)[:3], None), []).append(other)
    pairs = []
    for row in rows:
        if left := waiting.get(_series(row)):
            pairs.append((row, left.pop()))
        else:
            alike = of_ranks.get((*_series(row)[:3], None), ())
            pairs += [(row, o) for o in alike if (o.rank is None) != (row.rank is None)]
    return pairs


def _differences(pairs: list[_RowPair], rtol: float) -> Iterator[tuple[_Tensor, _Judged]]:
    # Unlike ==, this holds NaN equal to NaN, and tells the two zeros apart.
    unequal = [(a, b) for a, b in pairs if float(a.value).hex() != float(b.value).hex()]
    if not unequal:
        return
    sizes: dict[_Tensor, dict[str, float]] = {}
    for row, other in pairs:
        if math.isfinite(row.value) and math.isfinite(other.value):
            stats = sizes.setdefault((row.layer, row.tensor, row.rank), {})
            size = max(abs(row.value), abs(other.value))
            if name := histogram_of(row.stat):
                stats[name] = stats.get(name, 0) + (row.value + other.value) / 2
            else:
                stats[row.stat] = size
    # A gradient that should be zero, such as a key bias's, is all rounding.
    noise = sizes.get(("", GRAD, None), {}).get("total_norm", 0) * min(1, 10 * rtol)
    for row, other in unequal:
        tensor = row.layer, row.tensor, row.rank
        floor = noise if role_of(row.tensor) == GRAD else 0
        yield tensor, _judge(row, other.value, sizes.get(tensor, {}), rtol, floor)


def _judge(row: Row, second: float, sizes: dict[str, float], rtol: float, noise: float) -> _Judged:
    """`sizes` holds the magnitude of each of the tensor's statistics, and histograms' totals."""
    distance = abs(row.value - second)
    floor = _scale(row.stat, sizes)
    if not (math.isfinite(row.value) and math.isfinite(second)):
        gap = math.inf
    else:
        gap = distance and distance / max(abs(row.value), abs(second), floor or 0, noise)
    difference = Difference(
        row.step, row.layer, row.tensor, row.stat, row.rank, row.value, second, gap
    )
    if gap <= rtol or gap == math.inf or rtol == 0:
        return _Judged(difference, gap > rtol)
    if any(part in row.stat for part in _JUMPY):
        has_steadier = any(name in sizes for name in _OF_VALUES)
        doubt = f"One rounding can move {row.stat} far. Log std too, to be sure."
        return _Judged(difference, not has_steadier, doubt)
    if histogram_of(row.stat):
        # One rounding can carry an element over a bin's edge.
        return _Judged(difference, distance != 1)
    if floor is None:
        doubt = (
            f"The {row.stat} was judged against itself, so if it is near zero this may be mere "
            "rounding. Log std too, to be sure."
        )
        return _Judged(difference, True, doubt)
    return _Judged(difference, True)


def _scale(stat: str, sizes: dict[str, float]) -> float | None:
    """Returns what a value near zero is judged against, or None if that takes a size that was not
    logged.
    """
    if stat in _SIGNED:
        for names in _SIZES:
            if known := [sizes[name] for name in names if name in sizes and name != stat]:
                return max(known)
        return None
    if stat == "std":
        # The spread of a nearly constant tensor is mostly its rounding.
        return max(sizes.get("rms", 0), sizes.get("mean", 0))
    if name := histogram_of(stat):
        return sizes.get(name, 0)
    return 100 if "%" in stat else 1 if stat == "kurtosis" else 0


def _side(
    log: TrainingLog, steps: list[int], compared: Counter[_Series], unmatched: int
) -> DiffSide:
    matched = {(layer, tensor, histogram_of(stat) or stat) for layer, tensor, stat, _ in compared}
    logged = dict.fromkeys((r.layer, r.tensor, histogram_of(r.stat) or r.stat) for r in log.rows)
    return DiffSide(
        path=str(log.path),
        simulated=log.simulated,
        first_nan_step=log.first_nan.step if log.first_nan else None,
        unmatched_steps=sorted({row.step for row in log.rows}.difference(steps)),
        unmatched_series=[Row(0, *names, 0).metric for names in logged if names not in matched],
        unmatched_rows=unmatched,
    )


def _explanation(
    parting: Difference | None, agreeing: int | None, inexact: Difference | None
) -> str:
    if parting is None:
        if inexact is None:
            return "Every value that both runs logged is the same in every bit."
        return "Every value that both runs logged is within the tolerance."
    if agreeing is None:
        when = "They differ at the first step that both logged."
    elif agreeing == parting.step - 1:
        when = f"They still agreed at step {agreeing}."
    else:
        when = (
            f"They still agreed at step {agreeing}. No step between is in both logs, so they may "
            "have parted at any of those, and in another layer."
        )
    if len({(d.step, d.layer, d.tensor) for d in (inexact or parting, parting)}) > 1:
        when += " Smaller differences came first, and this one may have grown from them."
    return when


def _cause(parting: Difference) -> str:
    # A weight's other statistics, such as its cast's, also depend on the recipe.
    if parting.tensor == "weight" and (parting.stat in _OF_VALUES or histogram_of(parting.stat)):
        if parting.step == 0:
            return "The first thing to part is a weight, so they began from different weights."
        return (
            "The first thing to part is a weight, so the update of an earlier step did it, or "
            "a checkpoint did, and not this layer."
        )
    if parting.tensor == LOSS:
        return "The first thing to part is the loss. Look at the labels, and at how it is averaged."
    if role_of(parting.tensor) == GRAD:
        return (
            "The first thing to part is `.grad`, as the optimizer gets it. If the layers' own "
            "gradients agree, look at zero_grad(), accumulation, clipping and the reduction."
        )
    if parting.tensor in ("activation", "gradient") and parting.stat in _OF_VALUES:
        return f"The {parting.tensor} is what the layer receives, so the cause lies before it."
    return ""


def _notes(logs: list[TrainingLog], doubt: str | None, excused: Difference | None) -> Iterator[str]:
    if doubt:
        yield doubt
    if excused:
        yield (
            f"At step {excused.step}, {excused.stat} of the {excused.tensor} of {excused.layer!r} "
            f"is {excused.first:.6g} against {excused.second:.6g}. One rounding can do that, so "
            "it does not count."
        )
    if any(log.other_groups for log in logs):
        yield "Only one reduction group was compared. Name the others' stats.rank*.jsonl in turn."


def _nothing_in_common(logs: list[TrainingLog], shares_no_step: bool) -> str:
    for log in logs:
        if not log.rows:
            return f"{log.path} has no rows to compare. Name the log of a run that took a step."
    one, other = logs
    if shares_no_step:
        spans = [f"{min(r.step for r in g.rows)} to {max(r.step for r in g.rows)}" for g in logs]
        return (
            f"{one.path} (steps {spans[0]}) and {other.path} (steps {spans[1]}) have no step in "
            "common. Log both runs on the same schedule."
        )
    return (
        f"{one.path} and {other.path} have no statistic in common: one has "
        f"{one.rows[0].metric}, the other {other.rows[0].metric}. Watch the same model with the "
        "same config."
    )
