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
    """filelock sleeps between its attempts, and a run sleeps for nothing else."""
    with contextlib.suppress(OSError):
        return "nanosleep" in Path(f"/proc/{pid}/wchan").read_text()


def until(condition):
    end = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < end, "It never happened."
        time.sleep(0.05)
