"""Imports the slow libraries once, and forks a process for each client.

It never imports numgap, so a fork can still show that a script runs without it.
"""

import contextlib
import gc
import importlib
import json
import os
import select
import signal
import socket
import sys

import shortcuts
import torch
from warm.fork import run

LIBRARIES = (
    "torch.distributed.run",
    "torchao.quantization.pt2e.quantize_pt2e",
    "executorch.backends.xnnpack.partition.xnnpack_partitioner",
    "executorch.devtools",
)


def warm_up():
    # A pool of threads does not survive a fork.
    torch.set_num_threads(1)
    shortcuts.take()
    for name in LIBRARIES:
        importlib.import_module(name)
    shortcuts.keep_quantizer_patterns()
    shortcuts.keep_onnx_signatures()
    from executorch.backends.xnnpack.partition.graphs import bilinear_2d, sdpa

    # The first lowering to XNNPACK in each process would trace these.
    bilinear_2d.get_graphs()
    sdpa.get_graphs()
    # numgap switches the telemetry of these runtimes off before it imports them.
    assert not {"numgap", "onnxruntime", "openvino"} & sys.modules.keys()


def start(client, inherited, python):
    _, streams, *_ = socket.recv_fds(client, 1, 3)
    with client.makefile() as lines:
        line = lines.readline()
    pid = os.fork() if line.endswith("\n") else None
    if pid == 0:
        for connection in (client, *inherited):
            connection.close()
        run(json.loads(line), streams, python)
    for stream in streams:
        os.close(stream)
    return pid


def serve(address, python):
    """Runs until its input is closed."""
    listener, forks = socket.create_server(address, family=socket.AF_UNIX), {}
    print("ready", flush=True)
    while True:
        readable, *_ = select.select([0, listener, *forks], [], [], 0.02 if forks else None)
        for client, pid in list(forks.items()):
            # A client sends nothing after its job, so it has been killed.
            if client in readable or 0 in readable:
                os.kill(pid, signal.SIGKILL)
            ended, status = os.waitpid(pid, 0 if client in readable else os.WNOHANG)
            if ended:
                del forks[client]
                with client, contextlib.suppress(OSError):
                    client.sendall(b"%d\n" % os.waitstatus_to_exitcode(status))
        if 0 in readable:
            return
        if listener in readable:
            client, _ = listener.accept()
            if pid := start(client, [listener, *forks], python):
                forks[client] = pid


if __name__ == "__main__":
    warm_up()
    gc.freeze()
    serve(*sys.argv[1:])
    # Skips a long last collection.
    os._exit(0)
