"""What Linux says about running processes."""

import contextlib
import time
from pathlib import Path
from typing import NamedTuple

# Only a test that has failed waits this long.
PATIENCE = 300


class Process(NamedTuple):
    pid: int
    state: str
    parent: int
    session: int


def processes():
    for path in Path("/proc").iterdir():
        with contextlib.suppress(OSError, ValueError):
            pid = int(path.name)
            state, parent, _, session = (path / "stat").read_text().rpartition(")")[2].split()[:4]
            if state != "Z":
                yield Process(pid, state, int(parent), int(session))


def waits_for_a_lock(pid):
    rows = (line.split() for line in Path("/proc/locks").read_text().splitlines())
    return any(row[1] == "->" and row[5] == str(pid) for row in rows)


def until(condition):
    end = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < end, "It never happened."
        time.sleep(0.05)
