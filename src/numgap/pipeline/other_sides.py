"""Chooses the target for what `--against` names. It imports no runtime that is not needed."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numgap.errors import InputError
from numgap.pipeline.options import Options
from numgap.targets.base import Target
from numgap.targets.open import OpenTarget
from numgap.targets.registry import file_readers

if TYPE_CHECKING:
    from numgap.loading.model_spec import ModelSpec
    from numgap.results.comparison import Comparison

_ARRAYS = (".npy", ".npz", ".safetensors")


def is_pte(other: Any) -> bool:
    return isinstance(other, str | os.PathLike) and Path(other).suffix.lower() == ".pte"


def examine_program(spec: ModelSpec, target: Target, options: Options) -> Comparison:
    """A `.pte` that differs from a build of the model is compared as a second implementation."""
    from torch.nn import Module

    from numgap.pipeline.model_warnings import examine_with_warnings
    from numgap.targets.executorch.prebuilt.target import PrebuiltTarget

    try:
        return examine_with_warnings(spec, target, options)
    except InputError:
        # Or the model does not export as it is, which a program from `export_llm` need not.
        if not isinstance(spec.model, Module) or options.recipe is not None:
            raise
    assert isinstance(target, PrebuiltTarget)
    target.rest()
    with target.as_other_side() as side:
        result = examine_with_warnings(spec, side, dataclasses.replace(options, quantize=None))
    result.notes.append(
        "The file is not shown to be a build of the model as it was given, so it was compared "
        "as a second implementation, in its own formats."
    )
    return result


def other_side(other: Any) -> OpenTarget:
    suffixes = ", ".join(sorted(file_readers()))
    kinds = f"a model file, hf:NAME, a {suffixes} or .pte file, or a folder of arrays"
    if isinstance(other, type) and issubclass(other, OpenTarget):
        other = other()
    if isinstance(other, OpenTarget):
        return other
    if isinstance(other, str | os.PathLike) and not str(other).startswith("hf:"):
        path = Path(other).expanduser()
        suffix = path.suffix.lower()
        if not path.exists():
            raise InputError(f"There is no file or folder {path}. --against takes {kinds}.")
        if path.is_dir() and (path / "config.json").exists():
            pass
        elif path.is_dir() or suffix in _ARRAYS:
            from numgap.targets.against.arrays import ArrayFolder

            return ArrayFolder(path)
        elif reader := file_readers().get(suffix):
            return reader.load()(path)
        elif suffix not in (".py", ".pt2"):
            raise InputError(f"numgap cannot run {path}. --against takes {kinds}.")
    elif not (isinstance(other, str) or callable(other) or hasattr(other, "graph_signature")):
        raise InputError(
            f"`against` is of type {type(other).__name__}. Give a module, a function, {kinds}."
        )
    from numgap.targets.against.pytorch import PyTorchSide

    return PyTorchSide(other)
