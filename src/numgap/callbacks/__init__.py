"""Callbacks that put `numgap.watch` inside a trainer. Each loads its library on its first use."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from numgap.callbacks.for_lightning import LightningCallback
    from numgap.callbacks.for_transformers import TransformersCallback

__all__ = ["LightningCallback", "TransformersCallback"]

_HOMES = {"LightningCallback": "for_lightning", "TransformersCallback": "for_transformers"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
