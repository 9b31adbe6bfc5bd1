"""What the user gives beside the model. Importing this does not load torch."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numgap.errors import InputError
from numgap.results.workload import TASKS

_HUB = "hf:"


@dataclass(frozen=True)
class Hooks:
    """The arguments of a Python call that take the place of a model file's functions."""

    samples: Any = None
    dynamic_shapes: Any = None
    quantizer: Any = None
    lower: Any = None
    metric: Any = None
    preprocess: Any = None
    loss: Any = None


@dataclass(frozen=True)
class Workload:
    """The data that the model runs on, and how it is called."""

    data: Any = None
    calibration: Any = None
    """Each is a path or an iterable."""
    column: str | None = None
    task: Any = None
    steps: int | None = None
    method: str | None = None
    pte: Path | None = None
    recorded: Path | None = None
    """A program that is built already, and what a device made of one."""
    against: Any = None
    """A second implementation."""

    def __post_init__(self) -> None:
        if self.task not in (None, "none", *TASKS):
            raise InputError(
                f"There is no task {self.task!r}. Choose from: {', '.join(TASKS)}, none."
            )
        if self.column is not None and self.data is None and self.calibration is None:
            raise InputError("--column names the texts in a data file. Give one with --data.")


def hub_name(model: object) -> str | None:
    """Returns what transformers would load, if the model is `hf:NAME` or a folder."""
    if not isinstance(model, str | os.PathLike):
        return None
    text = str(model)
    path = Path(text.removeprefix(_HUB)).expanduser()
    if path.is_dir() and not (path / "config.json").exists() and not text.startswith(_HUB):
        raise InputError(
            f"The folder {path} has no config.json. Name one that save_pretrained wrote."
        )
    if text == _HUB:
        raise InputError(
            "The name after hf: is missing. Give one such as hf:distilbert/distilgpt2."
        )
    return (
        str(path) if path.is_dir() else text.removeprefix(_HUB) if text.startswith(_HUB) else None
    )
