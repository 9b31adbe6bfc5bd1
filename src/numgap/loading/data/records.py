"""What a data set holds, before it is fitted to a model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

DataKind = Literal["tensors", "images", "sounds", "texts"]


@dataclass(frozen=True)
class StoredArray:
    """A stored tensor, of which some rows can be read without the rest."""

    shape: tuple[int, ...]
    read: Callable[[Any], torch.Tensor]
    """Takes an index or a slice of the first dimension, or `...` for all."""


class Arrays(NamedTuple):
    """The tensors of one file or one item. They may hold many samples."""

    name: str
    arrays: dict[str, StoredArray]
    """By their dotted path. Those that only have a position are `0`, `1` and so on."""
    is_one_call: bool = False
    """It came from an iterable, whose batches a model with dynamic shapes takes whole."""


class Raw(NamedTuple):
    """One sample that needs preprocessing: a text, or the file of an image or a sound."""

    name: str
    content: str | Path


DataRecord = Arrays | Raw
