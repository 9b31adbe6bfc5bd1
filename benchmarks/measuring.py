"""Runs a command and measures it."""

import contextlib
import itertools
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil


def measure(command, stdout=subprocess.DEVNULL, statuses=(0,), **environment):
    """Wall seconds, and the peak memory in MB of the command's largest process."""
    start = time.perf_counter()
    streams = {"stdout": stdout, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(command, env=os.environ | environment, **streams)
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in statuses:
        sys.exit(f"Failed: {' '.join(map(str, command))}")
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return time.perf_counter() - start, usage.ru_maxrss / unit


def anonymous_peak(command, stdout=subprocess.DEVNULL, statuses=(0,), **environment):
    """Wall seconds, and the peak in MB of the anonymous memory of all its processes together.

    Mapped files do not count, since the system can drop their pages. Needs Linux.
    """
    start, peak = time.perf_counter(), 0
    streams = {"stdout": stdout, "stderr": subprocess.DEVNULL}
    process = psutil.Popen(command, env=os.environ | environment, **streams)
    family, looks = [process], itertools.count()
    while process.poll() is None:
        with contextlib.suppress(psutil.Error, OSError):
            # Listing the children takes far longer than reading their memory.
            if next(looks) % 20 == 0:
                family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(_anonymous_kb(member.pid) for member in family))
        time.sleep(0.01)
    if process.returncode not in statuses:
        sys.exit(f"Failed: {' '.join(map(str, command))}")
    return time.perf_counter() - start, peak / 2**10


def _anonymous_kb(pid):
    """Shared memory counts too: a file in a tmpfs is no less in memory."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return 0
    return sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status)))
