"""Finds Qualcomm's libraries: in the user's SDK, or else in the wheel `onnxruntime-qnn`.

ExecuTorch downloads the SDK unless `QNN_SDK_ROOT` is set, so this sets it first.
"""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import importlib.util
import os
import platform
import sys
from pathlib import Path

import platformdirs

from numgap.errors import InputError, require

_ROOT = "QNN_SDK_ROOT"
_HOST = Path("lib", "x86_64-linux-clang")
_LIBRARIES = ("libQnnHtp.so", "libQnnSystem.so")


def find_libraries() -> Path:
    """Returns their folder, and points `QNN_SDK_ROOT` at it for this process and its children."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise InputError("Qualcomm's emulator runs only on x86-64 Linux. Use such a machine.")
    if not os.environ.get(_ROOT):
        require("onnxruntime_qnn", extra="qnn", purpose=f"Without {_ROOT}, the target qnn")
        os.environ[_ROOT] = str(_root_for_wheel())
    folder = Path(os.environ[_ROOT], _HOST)
    if missing := [name for name in _LIBRARIES if not (folder / name).exists()]:
        raise InputError(
            f"{_ROOT} has no {_HOST / missing[0]}. Point it at Qualcomm's AI Runtime SDK, or unset "
            "it to use the wheel onnxruntime-qnn."
        )
    return folder


def load_libraries() -> None:
    """Loads them by their paths, so that ExecuTorch finds them without `LD_LIBRARY_PATH`."""
    # Their own unwinder would otherwise take the place of the one that torch's exceptions need.
    import torch  # noqa: F401

    folder = find_libraries()
    for name in _LIBRARIES:
        try:
            ctypes.CDLL(str((folder / name).resolve()))
        except OSError as error:
            raise InputError(
                f"Cannot load Qualcomm's {name}: {error}. It needs glibc 2.35 or later, and the "
                "SDK's copy also needs LLVM's libc++."
            ) from error


def _root_for_wheel() -> Path:
    """Returns a folder in the SDK's layout, which links to the wheel."""
    spec = importlib.util.find_spec("onnxruntime_qnn")
    assert spec is not None and spec.origin is not None
    wheel = Path(spec.origin).parent
    name = hashlib.sha256(os.fsencode(wheel)).hexdigest()[:16]
    root = platformdirs.user_cache_path("numgap") / "qnn" / name
    (root / _HOST).parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (root / _HOST).symlink_to(wheel, target_is_directory=True)
    return root
