"""The steps on which a feature runs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from numgap.storage.yaml_document import ConfigError, Word, listed
from numgap.training.config.parameters import Entries, typed

KEYS = ("freq", "start_step", "end_step", "start_end_list")


@dataclass(frozen=True)
class Schedule:
    freq: int = 1
    windows: tuple[tuple[int, float], ...] = ((0, math.inf),)
    """First and last steps."""

    def __contains__(self, step: int) -> bool:
        return step % self.freq == 0 and any(first <= step <= last for first, last in self.windows)

    def has_any(self, start: int, end: int) -> bool:
        """Returns whether it has a step from `start` to `end`, inclusive."""
        firsts = ((max(first, start), min(last, end)) for first, last in self.windows)
        return any(math.ceil(first / self.freq) * self.freq <= last for first, last in firsts)


def read_schedule(entries: Entries, *, lists_exclude_end: bool = False) -> Schedule:
    given = {name: entries[name] for name in KEYS if entries.get(name, (None, None))[1] is not None}

    def number(name: str, default: int, lowest: int) -> int:
        return _at_least(lowest, *given[name]) if name in given else default

    if "start_end_list" in given and given["start_end_list"][1] != []:
        key, pairs = given["start_end_list"]
        windows = [_listed_window(pair, key, lists_exclude_end) for pair in listed(pairs, key)]
    else:
        place = given["end_step"][0] if "end_step" in given else None
        windows = [_window(number("start_step", 0, 0), number("end_step", -1, -1), place)]
    return Schedule(number("freq", 1, 1), tuple(windows))


def _at_least(lowest: int, key: Word, value: Any) -> int:
    if (number := typed(value, int, key)) < lowest:
        raise ConfigError(key, f"{key!r} must be at least {lowest}, not {number}.")
    return number


def _listed_window(pair: Any, key: Word, excludes_end: bool) -> tuple[int, float]:
    if not isinstance(pair, list) or len(pair) != 2:
        raise ConfigError(key, f"{key!r} holds {pair!r}. Give pairs, as in [[0, 10], [50, 60]].")
    first, last = _window(_at_least(0, key, pair[0]), _at_least(-1, key, pair[1]), key)
    return first, last - excludes_end


def _window(first: int, last: int, key: Word | None) -> tuple[int, float]:
    if last == -1:
        return first, math.inf
    if last < first:
        raise ConfigError(key, f"The steps end at {last}, before they start at {first}. Swap them.")
    return first, last
