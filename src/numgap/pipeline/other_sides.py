"""Chooses the target for what `--against` names. It imports no runtime that is not needed."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from numgap.errors import InputError
from numgap.targets.open import OpenTarget

_ARRAYS = (".npy", ".npz", ".safetensors")
_KINDS = "a model file, hf:NAME, a .onnx, .gguf or .pte file, or a folder of arrays"


def is_pte(other: Any) -> bool:
    return isinstance(other, str | os.PathLike) and Path(other).suffix.lower() == ".pte"


def other_side(other: Any) -> OpenTarget:
    if isinstance(other, type) and issubclass(other, OpenTarget):
        other = other()
    if isinstance(other, OpenTarget):
        return other
    if isinstance(other, str | os.PathLike) and not str(other).startswith("hf:"):
        path = Path(other).expanduser()
        suffix = path.suffix.lower()
        if not path.exists():
            raise InputError(f"There is no file or folder {path}. --against takes {_KINDS}.")
        if path.is_dir() and (path / "config.json").exists():
            pass
        elif path.is_dir() or suffix in _ARRAYS:
            from numgap.targets.against.arrays import ArrayFolder

            return ArrayFolder(path)
        elif suffix == ".onnx":
            from numgap.targets.onnx.given.target import OnnxFile

            return OnnxFile(path)
        elif suffix == ".gguf":
            from numgap.targets.llama_cpp.target import GgufFile

            return GgufFile(path)
        elif suffix not in (".py", ".pt2"):
            raise InputError(f"numgap cannot run {path}. --against takes {_KINDS}.")
    elif not (isinstance(other, str) or callable(other) or hasattr(other, "graph_signature")):
        raise InputError(
            f"`against` is of type {type(other).__name__}. Give a module, a function, {_KINDS}."
        )
    from numgap.targets.against.pytorch import PyTorchSide

    return PyTorchSide(other)
