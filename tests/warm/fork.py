"""Makes a fork of the server act as a new `python` with a client's arguments."""

import atexit
import os
import runpy
import sys
import tempfile
import threading
import traceback
import types
from pathlib import Path

import numpy
import torch


def run(job, streams, python):
    """Never returns."""
    status = 1
    try:
        _adopt(job, streams, python)
        _execute(*job["arguments"])
        status = 0
    except SystemExit as ending:
        if isinstance(ending.code, int | None):
            status = ending.code or 0
        else:
            print(ending.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            threading._shutdown()
            atexit._run_exitfuncs()
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(status)


def _adopt(job, streams, python):
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(job["folder"])
    os.environ.clear()
    os.environ.update(job["environment"])
    tempfile.tempdir = None
    # The server's first entry is the folder of the tests.
    sys.path[:1] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.path_importer_cache.clear()
    sys.modules["__main__"] = types.ModuleType("__main__")
    # The processes that it starts are warm too.
    sys.executable = python
    # A runtime's process ends at once unless its parent is the one that started it.
    os.getppid = lambda: job["parent"]
    # After a fork torch makes its pool anew, and autograd's threads would race to do so.
    torch.set_num_threads(1)
    torch.seed()
    numpy.random.seed()


def _execute(first, *rest, has_folder=True):
    if first in ("-u", "-P"):
        _execute(*rest, has_folder=has_folder and first != "-P")
        return
    folder = Path.cwd() if first in ("-c", "-m") else Path(first).resolve().parent
    sys.path[:0] = [str(folder)] * has_folder
    sys.argv = [first, *(rest[1:] if first in ("-c", "-m") else rest)]
    if first == "-c":
        exec(compile(rest[0], "<string>", "exec"), vars(sys.modules["__main__"]))
    elif first == "-m":
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(str(Path(first).absolute()), run_name="__main__")
