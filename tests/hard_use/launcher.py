"""A warm process that forks real runs of the command, since a new one would mostly import.

A run can send itself a signal at a moment: a step that it announces, or an operation on a file.
"""

import atexit
import contextlib
import gc
import json
import os
import re
import resource
import signal
import sys
import tempfile
import traceback
from pathlib import Path

import torch
from hard_use.processes import processes

import numgap
from numgap.cli import main, streams


def signal_at(moment, number, hangs_runtime):
    pending = [re.compile(moment)]

    def reach(label):
        if pending and pending[0].match(label):
            pending.clear()
            for child in children() if hangs_runtime else ():
                os.kill(child, signal.SIGSTOP)
            # A terminal sends Ctrl-C to the whole group.
            os.kill(0 if number == signal.SIGINT else os.getpid(), number)

    def audit(event, arguments):
        if event in ("os.rename", "os.remove"):
            reach(f"{event[3:]} {Path(arguments[event == 'os.rename']).name}")

    @contextlib.contextmanager
    def progress(console, animated):
        yield reach

    streams.progress = progress
    sys.addaudithook(audit)


def children():
    found = [process.pid for process in processes() if process.parent == os.getpid()]
    assert found
    return found


def run(job):
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(job["folder"])
    os.environ.update(job["environment"])
    tempfile.tempdir = None
    for number, path in enumerate([os.devnull, job["stdout"], job["stderr"]]):
        os.dup2(os.open(path, os.O_RDWR | os.O_CREAT), number)
    if job["largest_file"] is not None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (job["largest_file"],) * 2)
    if job["at"]:
        signal_at(job["at"], job["signal"], job["hangs_runtime"])
    sys.argv = ["numgap", *job["arguments"]]
    try:
        main()
    except SystemExit as ending:
        return ending.code or 0
    except BaseException:
        traceback.print_exc()
        return 99


def serve():
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    # A pool of threads does not survive a fork.
    torch.set_num_threads(1)
    gc.disable()
    with tempfile.TemporaryDirectory() as out:
        model, x = torch.nn.Linear(2, 2), torch.ones(1, 2)
        numgap.compare(model, x, target=["fp16", "onnxruntime"], cache=False, out=out)
    gc.freeze()
    for line in sys.stdin:
        job = json.loads(line)
        if "poll" in job:
            pid, status = os.waitpid(job["poll"], os.WNOHANG)
            print(json.dumps(os.waitstatus_to_exitcode(status) if pid else None), file=replies)
        elif pid := os.fork():
            print(pid, file=replies)
        else:
            atexit._clear()
            status = run(job)
            atexit._run_exitfuncs()
            os._exit(status)


if __name__ == "__main__":
    serve()
    # Skips a long last collection.
    os._exit(0)
