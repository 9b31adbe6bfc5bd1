"""Finds a feature's class by its name in a config."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from importlib.metadata import entry_points

from numgap.errors import InputError, summarize
from numgap.training.features import engine_modules, files, precision
from numgap.training.features.dumps import DumpTensors
from numgap.training.features.engine import adapted
from numgap.training.features.statistics import (
    LogFp8TensorStats,
    LogNvfp4TensorStats,
    LogTensorStats,
)
from numgap.training.plan import Feature

ENTRY_POINTS = "numgap.features"

_BUILT_IN: dict[str, type[Feature]] = {
    "LogTensorStats": LogTensorStats,
    "LogFp8TensorStats": LogFp8TensorStats,
    "LogNvfp4TensorStats": LogNvfp4TensorStats,
    "DumpTensors": DumpTensors,
    "FakeQuant": precision.FakeQuant,
    "PerTensorScaling": precision.PerTensorScaling,
    "DisableQuantizationGEMM": precision.DisableQuantizationGEMM,
    "DisableQuantizationLayer": precision.DisableQuantizationLayer,
    "DisableFP8GEMM": precision.DisableQuantizationGEMM,
    "DisableFP8Layer": precision.DisableQuantizationLayer,
}


class Catalogue:
    """Looks among the built-in ones, the folders, the imported classes and the entry points."""

    def __init__(self, folders: Iterable[str | os.PathLike[str]] = ()) -> None:
        self._known = dict(_BUILT_IN)
        origins = dict.fromkeys(_BUILT_IN, "numgap")
        for path, kind in files.features_in(folders):
            if (other := origins.setdefault(kind.__name__, str(path))) != str(path):
                raise InputError(f"{path} and {other} both define {kind.__name__}. Rename one.")
            self._known[kind.__name__] = kind
        # A notebook's latest definition wins.
        imported = sorted(_imported(Feature), key=lambda kind: kind._number)
        self._known = {kind.__name__: kind for kind in imported} | self._known

    def names(self) -> list[str]:
        return [*self._known, *entry_points(group=ENTRY_POINTS).names]

    def find(self, name: str) -> type[Feature] | None:
        return self._known.get(name) or _installed(name)


def _imported(parent: type[Feature]) -> Iterator[type[Feature]]:
    for kind in parent.__subclasses__():
        if not kind.__module__.startswith(("numgap.", files.MODULE_PREFIX)):
            yield kind
        yield from _imported(kind)


def _installed(name: str) -> type[Feature] | None:
    for entry in entry_points(group=ENTRY_POINTS, name=str(name)):
        try:
            with engine_modules.standing_in():
                kind = entry.load()
        except Exception as error:
            raise InputError(
                f"The feature {name} ({entry.value}) fails to load, with {summarize(error)}. "
                "Reinstall its package."
            ) from error
        if isinstance(kind, type) and issubclass(kind, Feature):
            return kind
        if engine_modules.is_registered(kind):
            return adapted(kind)
        raise InputError(f"{entry.value} is no feature. Derive it from numgap.Feature.")
    return None
