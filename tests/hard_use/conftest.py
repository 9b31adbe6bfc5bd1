import contextlib
import json
import os
import signal
import subprocess
import sys

import pytest
from hard_use.processes import processes, until
from support import ROOT

MODEL = """
import torch

def build():
    torch.manual_seed({seed})
    model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Linear({width}, {width}))
    return model.eval(), (torch.randn({rows}, {width}),)
"""


class Run:
    def __init__(self, ask, job):
        self._ask, self._job = ask, job
        self.pid, self.status = ask(job), None

    def has_ended(self):
        if self.status is None:
            self.status = self._ask({"poll": self.pid})
        return self.status is not None

    def processes(self):
        return [process for process in processes() if process.session == self.pid]

    def is_stopped(self):
        assert not self.has_ended(), self.stderr
        return any(each.pid == self.pid and each.state == "T" for each in self.processes())

    def wait(self):
        """For every process that the run has started, too."""
        until(lambda: self.has_ended() and not self.processes())
        return self

    @property
    def stderr(self):
        return self._job["stderr"].read_text()

    @property
    def document(self):
        assert self.status == 0, self.stderr
        return json.loads(self._job["stdout"].read_text())


class Computer:
    """A user's working folder, with a cache and a temporary folder of its own."""

    def __init__(self, ask, folder):
        self._ask, self.folder, self.runs = ask, folder, []
        self.cache, self.temporary, self.out = (folder / n for n in ("cache", "tmp", "out"))
        self.temporary.mkdir()
        self.model("old.py", seed=0)
        self.model("new.py", seed=1)

    def model(self, name, seed=0, width=4, rows=2):
        (self.folder / name).write_text(MODEL.format(seed=seed, width=width, rows=rows))

    def start(self, command, **options):
        job = {
            "arguments": command.split(),
            "folder": self.folder,
            "environment": {"TMPDIR": self.temporary, "NUMGAP_CACHE_DIR": self.cache},
            "stdout": self.folder / f"{len(self.runs)}.stdout",
            "stderr": self.folder / f"{len(self.runs)}.stderr",
            "at": None,
            "largest_file": None,
            "hangs_runtime": False,
        }
        self.runs.append(Run(self._ask, job | options))
        return self.runs[-1]

    def run(self, command, **options):
        return self.start(command, **options).wait()

    def litter(self):
        """Drafts, locks and temporary folders."""
        places = (self.temporary, self.cache, self.out)
        return [path for place in places for path in place.glob("*numgap-*")]

    def results(self):
        return {path.name: path.read_bytes() for path in self.out.iterdir() if path.is_file()}


@pytest.fixture(scope="session")
def launcher():
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    command = [sys.executable, "-m", "hard_use.launcher"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT / "tests", **pipes) as process:

        def ask(message):
            print(json.dumps(message, default=str), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask


@pytest.fixture
def computer(launcher, tmp_path):
    made = Computer(launcher, tmp_path)
    yield made
    for run in made.runs:
        for process in run.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)
