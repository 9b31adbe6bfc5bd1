"""Opens a `.pt2` archive without unpickling arbitrary objects."""

import contextlib
import importlib
import json
import os
import pickle
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.export import ExportedProgram

from numgap.errors import InputError, summarize
from numgap.formats.archive import Archive
from numgap.formats.program_json import check_expressions

# Entries that torch unpickles or links whatever `weights_only` says.
_EXECUTABLE_ENTRY = re.compile(r"(^|/)(custom_obj_|opaque_obj_|aotinductor/)", re.IGNORECASE)
_GRAPH_ENTRY = re.compile(r"(^|/)(models/[^/]*|serialized_exported_program)\.json$")
_TRUST_IT = (
    "If you trust it, open it with torch.export.load in a model file whose build() returns "
    "(program, example_inputs)."
)


def load_pt2(path: Path) -> ExportedProgram:
    try:
        with path.open("rb") as file:
            archive = Archive(file)
            names = archive.names
            for name in filter(_GRAPH_ENTRY.search, names):
                check_expressions(json.loads(archive.read(name)))
    except (OSError, RecursionError, ValueError) as error:
        raise InputError(
            f"{path} is not a whole .pt2 archive ({summarize(error)}). "
            "Save it again with torch.export.save."
        ) from error
    if any(_EXECUTABLE_ENTRY.search(name) for name in names):
        raise InputError(f"{path} holds pickled objects or compiled code. {_TRUST_IT}")
    register_quantized_operators()
    try:
        with only_weights(), path.open("rb") as file:
            return torch.export.load(file)
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} holds pickled objects besides tensors. {_TRUST_IT}") from error
    except Exception as error:
        raise InputError(
            f"torch {torch.__version__} cannot open {path} ({summarize(error)}). "
            "Save it again with torch.export.save from this version."
        ) from error


def register_quantized_operators() -> None:
    """Imports the modules that register the operators of a stored, quantized program."""
    for module in ("torch.ao.quantization.fx._decomposed", "torchao.quantization.quant_primitives"):
        with contextlib.suppress(ImportError):
            importlib.import_module(module)


@contextlib.contextmanager
def only_weights() -> Iterator[None]:
    """Keeps torch from unpickling anything but tensors.

    torch.export.load passes `weights_only=False`, which only this variable overrides.
    """
    force, allow = "TORCH_FORCE_WEIGHTS_ONLY_LOAD", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"
    saved = {name: os.environ.pop(name) for name in (force, allow) if name in os.environ}
    os.environ[force] = "1"
    try:
        yield
    finally:
        del os.environ[force]
        os.environ.update(saved)
