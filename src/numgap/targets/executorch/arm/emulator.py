"""Finds QEMU, the cross compiler and the aarch64 wheel, and builds the runner with them."""

from __future__ import annotations

import difflib
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import platformdirs

from numgap.errors import InputError, TargetError
from numgap.storage.scratch import scratch_folder
from numgap.targets.child import Child

WHEEL_VARIABLE = "NUMGAP_ARM_EXECUTORCH"
_COMPILER = "aarch64-linux-gnu-g++"
_SOURCE = Path(__file__).with_name("runner.cpp")
_LIBRARIES = ("", "_threadpool", "_kernels_optimized", "_kernels_quantized", "_backend_xnnpack")
_FIRST_WITH_LIBRARIES = (1, 6)


class EmulatedChild(Child):
    """Takes the requests of ExecuTorch's own runner."""

    def __init__(self, core: str) -> None:
        super().__init__("numgap.targets.executorch.arm.runner")
        self.core, self._command = core, emulated_runner(core)

    def request(self, message: dict[str, Any], timeout: float) -> Any:
        return super().request(message | {"command": self._command}, timeout)


def emulated_runner(core: str) -> list[str]:
    """Returns the command that starts the runner on this core. The first use compiles it."""
    release = version("executorch").partition("+")[0]
    if sys.platform != "linux" or _numbers(release) < _FIRST_WITH_LIBRARIES:
        raise InputError(
            f"--arm-core needs Linux and ExecuTorch 1.6 or later, and this is {sys.platform} with "
            f"{release}. Use `numgap probe` to run the program on a device."
        )
    own = platformdirs.user_data_path("numgap") / f"executorch-{release}-aarch64"
    folder = Path(os.environ.get(WHEEL_VARIABLE) or own).expanduser().absolute()
    qemu = shutil.which("qemu-aarch64-static") or shutil.which("qemu-aarch64")
    has_wheel = (folder / f"executorch-{release}.dist-info").exists()
    if not (qemu and shutil.which(_COMPILER) and has_wheel):
        raise InputError(
            _what_to_install(bool(qemu and shutil.which(_COMPILER)), has_wheel, folder, release)
        )
    cores = re.findall(r"^ +(\S+)", _output([qemu, "-cpu", "help"]), re.M)
    if core not in cores:
        close = "".join(f"Did you mean {n}? " for n in difflib.get_close_matches(core, cores, 1))
        raise InputError(f"QEMU has no core {core!r}. {close}Choose from: {', '.join(cores)}.")
    libc = Path(_output([_COMPILER, "-print-file-name=libc.so.6"]).strip()).resolve()
    return [qemu, "-L", str(libc.parent.parent), "-cpu", core, str(_built(folder / "executorch"))]


def _what_to_install(has_programs: bool, has_wheel: bool, folder: Path, release: str) -> str:
    lines = ["--arm-core needs QEMU, a cross compiler and ExecuTorch's aarch64 wheel. Run:"]
    if not has_programs:
        lines.append("  sudo apt-get install qemu-user-static g++-aarch64-linux-gnu")
    if not has_wheel:
        lines.append(
            f"  pip install executorch=={release} --no-deps --platform manylinux_2_28_aarch64 "
            f"--target {shlex.quote(str(folder))}"
        )
        lines.append(f"To keep the wheel in another folder, name that in {WHEEL_VARIABLE}.")
    return "\n".join(lines)


def _built(package: Path) -> Path:
    include, libraries = package / "include", package / "lib"
    command = [
        *(_COMPILER, "-std=c++17", "-O1", str(_SOURCE), f"-I{include}"),
        f"-I{include / 'executorch/runtime/core/portable_type/c10'}",
        *("-DC10_USING_CUSTOM_GENERATED_MACROS", "-DET_EVENT_TRACER_ENABLED"),
        # Kernels and back ends register themselves, so no symbol of theirs is needed.
        *(f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-Wl,--no-as-needed"),
        *(f"-lexecutorch{name}" for name in _LIBRARIES),
    ]
    key = hashlib.sha256(repr((command, version("executorch"))).encode() + _SOURCE.read_bytes())
    path = platformdirs.user_cache_path("numgap") / "arm" / f"runner-{key.hexdigest()[:16]}"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(path.parent) as drafts:
            done = subprocess.run(
                [*command, "-o", drafts / "runner"], capture_output=True, text=True
            )
            if done.returncode:
                lines = "\n".join(done.stderr.splitlines()[-4:])
                raise TargetError(f"The runner for Arm does not compile:\n{lines}", "build")
            (drafts / "runner").replace(path)
    return path


def _output(command: list[str]) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout


def _numbers(release: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", release)[:2]))
