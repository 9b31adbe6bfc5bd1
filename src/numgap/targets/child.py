"""Keeps a runtime in a process of its own, where an abort or a hang cannot take numgap along.

The two sides exchange lines of JSON. The child names each step before it takes it, so that a
failure can be placed.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import queue
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import IO, Any, Self

from numgap.errors import TargetError, summarize
from numgap.storage.full_disk import NoRoom, lacked_room
from numgap.storage.garbage import trim_heap

Announce = Callable[[str, int | None], None]
"""Takes the stage and, while running, the sample's number."""

_LOG_LINES = 3
_REQUEST_MARK = "-- request --\n"
_LAUNCH = f"from {__name__} import launch; launch()"


class NoAnswer(TargetError):
    """A step took longer than the timeout."""


class Child:
    """Runs a module, whose main block calls `serve`. Restarts it after a failure."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> subprocess.Popen[bytes]:
        if self._process is None:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed by `stop`
            self._replies: queue.Queue[dict[str, Any] | None] = queue.Queue()
            # -P: a file in the user's folder must not stand in for a library.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _LAUNCH, self._module, str(os.getpid())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
            )
            arguments = (self._process.stdout, self._replies)
            threading.Thread(target=_read_replies, args=arguments, daemon=True).start()
        return self._process

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            assert self._process.stdin is not None
            with contextlib.suppress(OSError):
                self._process.stdin.close()
            self._log.close()
            self._process = None

    def request(self, message: dict[str, Any], timeout: float) -> Any:
        """Have the child carry out `message`, allowing each step `timeout` seconds.

        Returns what its handler returned.
        """
        process = self.start()
        assert process.stdin is not None
        with contextlib.suppress(OSError):
            process.stdin.write(json.dumps(message).encode() + b"\n")
            process.stdin.flush()
        step: dict[str, Any] = {"stage": "start", "sample": None}
        while True:
            try:
                # Importing a runtime is slow on any model, so it gets an allowance of its own.
                allowed = max(timeout, 300) if step["stage"] == "start" else timeout
                reply = self._replies.get(timeout=allowed)
            except queue.Empty:
                failure = self._failure(f"gave no answer in {allowed:g} s", step)
                text = f"{failure}\nIf it is only slow, raise --timeout."
                raise NoAnswer(text, failure.stage, failure.sample) from None
            except KeyboardInterrupt:
                # Its late answer must not be taken for that of the next request.
                self.stop()
                raise
            if reply is None:
                raise self._failure(_ending(process.wait()), step)
            if reply.get("is_full"):
                self.stop()
                raise NoRoom(reply["error"])
            if "error" in reply:
                raise self._failure(f"failed with {reply['error']}", step)
            if "stage" not in reply:
                return reply.get("result")
            step = reply

    def latency(self, message: dict[str, Any], timeout: float) -> float | None:
        """Return the seconds of a call, or None if repeated calls fail, as when a cache fills."""
        try:
            return float(self.request(message | {"timed": True}, timeout))
        except TargetError as error:
            if error.stage != "run":
                raise
            return None

    def _failure(self, problem: str, step: dict[str, Any]) -> TargetError:
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - 8192, 0))
        log = self._log.read().decode(errors="replace").rpartition(_REQUEST_MARK)[2]
        self.stop()
        activity = {"start": "starting", "load": "loading the program"}.get(
            step["stage"], f"running sample {step['sample']}"
        )
        lines = [f"While {activity}, the runtime {problem}"]
        logged = [f"  {line[:400]}" for line in log.splitlines() if line.strip()]
        # Some runtimes repeat their log in the exception.
        if logged and logged[0].rpartition("] ")[2].strip() not in problem:
            lines += (
                logged
                if len(logged) <= 2 * _LOG_LINES
                else [*logged[:_LOG_LINES], *logged[-_LOG_LINES:]]
            )
        return TargetError("\n".join(lines), step["stage"], step["sample"])


class RunsInChild:
    """A target whose runtime's process starts with it, and stops when it rests."""

    _child: Child

    def __enter__(self) -> Self:
        self._child.start()
        return self

    def rest(self) -> None:
        self._child.stop()


def launch() -> None:
    """Start the child. It is bound to its parent before the runtime's slow imports."""
    module, parent = sys.argv[1:]
    _die_with_parent(int(parent))
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def tied(command: list[str]) -> list[str]:
    """Wrap a command so that, on Linux, it ends when this process does."""
    if sys.platform != "linux":
        return command
    code = f"from {__name__} import become; become()"
    return [sys.executable, "-P", "-c", code, str(os.getpid()), *command]


def become() -> None:
    parent, *command = sys.argv[1:]
    _die_with_parent(int(parent))
    os.execv(command[0], command)


def serve(handle: Callable[[dict[str, Any], Announce], Any]) -> None:
    """Run the child's main loop."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)

    def announce(stage: str, sample: int | None) -> None:
        print(json.dumps({"stage": stage, "sample": sample}), file=replies)

    for line in sys.stdin:
        try:
            os.write(2, _REQUEST_MARK.encode())
            result = handle(json.loads(line), announce)
            # glibc would keep what the runtime has freed, while the parent needs the memory.
            trim_heap()
            print(json.dumps({"result": result}), file=replies)
        except Exception as error:
            print(
                json.dumps({"error": summarize(error), "is_full": lacked_room(error)}), file=replies
            )


def _read_replies(stream: IO[bytes], replies: queue.Queue[dict[str, Any] | None]) -> None:
    with stream:
        for line in stream:
            # Until `serve` takes over the stream, imports may print to it.
            with contextlib.suppress(ValueError):
                if line.startswith(b"{"):
                    replies.put(json.loads(line))
    replies.put(None)


def _ending(status: int) -> str:
    if status < 0:
        return f"was ended by {signal.Signals(-status).name}"
    return f"exited with status {status}"


def _die_with_parent(parent: int) -> None:
    """A hung kernel holds the interpreter lock, so only the operating system can end it."""
    if sys.platform == "linux":
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
        if os.getppid() != parent:
            sys.exit(1)
