"""Runs a command and measures it."""

import os
import subprocess
import sys
import time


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
