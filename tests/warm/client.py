"""Stands in for `python`: hands its arguments, folder, environment and streams to the server."""

import json
import os
import signal
import socket
import sys
from pathlib import Path


def main():
    address, *arguments = sys.argv[1:]
    job = {
        "arguments": arguments,
        "folder": str(Path.cwd()),
        "environment": dict(os.environ),
        "parent": os.getppid(),
    }
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"\n"], [0, 1, 2])
        server.sendall(json.dumps(job).encode() + b"\n")
        status = int(server.makefile().readline())
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


if __name__ == "__main__":
    main()
