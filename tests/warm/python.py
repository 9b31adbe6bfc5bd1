"""A stand-in for `sys.executable` that has PyTorch and ExecuTorch imported already.

It takes a script, `-c` or `-m`. A test of imports, of signals, or of a variable that a library
reads as it is imported needs `sys.executable` itself.
"""

import atexit
import functools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent


@functools.cache
def warm_python():
    # Elsewhere a fork after these imports is unsafe, or there is none.
    if sys.platform != "linux":
        return sys.executable
    folder = Path(tempfile.mkdtemp(prefix="warm-python-"))
    atexit.register(shutil.rmtree, folder)
    address, python = str(folder / "socket"), folder / "python"
    client = shlex.join([sys.executable, "-I", "-S", str(HERE / "client.py"), address])
    python.write_text(f'#!/bin/sh\nexec {client} "$@"\n')
    python.chmod(0o700)
    server = subprocess.Popen(
        [sys.executable, "-m", "warm.server", address, python],
        cwd=HERE.parent,
        env=os.environ | {"PYTHONPATH": ""},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    atexit.register(server.communicate)
    log = []
    while (line := server.stdout.readline()) != "ready\n":
        assert line, "".join(log)
        log.append(line)
    return str(python)
