"""Finds what changed between two profiles."""

from __future__ import annotations

from numgap.errors import InputError
from numgap.results.profile import GROUPINGS, MethodProfile, Profile, TimeChange, Timing

_FEWEST_RUNS = 5
_NOTHING = Timing(0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)


def add_changes(profile: Profile, baseline: Profile) -> None:
    if len(profile.methods) == len(baseline.methods) == 1:
        pairs = [(profile.methods[0], baseline.methods[0])]
    else:
        named = {method.name: method for method in baseline.methods if method.name}
        pairs = [(method, named[method.name]) for method in profile.methods if method.name in named]
    if not pairs:
        raise InputError(
            f"Cannot tell which runs of {profile.etdump} to hold against which of "
            f"{baseline.etdump}. Give records, which name their methods, or dumps of one method."
        )
    profile.baseline = baseline.etdump
    profile.notes += [f"Baseline: {note}" for note in baseline.notes if note not in profile.notes]
    for after, before in pairs:
        after.changes = _changes(before, after)
    if any(min(after.runs, before.runs) < _FEWEST_RUNS for after, before in pairs):
        profile.notes.append(f"With fewer than {_FEWEST_RUNS} runs, no change counts as clear.")


def _changes(before: MethodProfile, after: MethodProfile) -> list[TimeChange]:
    has_spread = min(before.runs, after.runs) >= _FEWEST_RUNS

    def is_clear(old: Timing, new: Timing) -> bool:
        return has_spread and (new.p10 > old.p90 or new.p90 < old.p10)

    changes = []
    for by in GROUPINGS:
        old, new = ({row.name: row.time for row in side.rows(by)} for side in (before, after))
        for name in old | new if old and new else ():
            then, now = old.get(name, _NOTHING), new.get(name, _NOTHING)
            changes.append(TimeChange(by, name, then.p50, now.p50, is_clear(then, now)))
    changes.sort(key=lambda change: -abs(change.after - change.before))
    then, now = before.total, after.total
    return [TimeChange("total", "total", then.p50, now.p50, is_clear(then, now)), *changes]
