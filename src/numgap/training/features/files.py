"""Loads features from users' Python files."""

from __future__ import annotations

import os
import re
import sys
import traceback
import types
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from numgap.errors import InputError, summarize
from numgap.training.features import engine_modules
from numgap.training.features.engine import adapted
from numgap.training.plan import Feature

MODULE_PREFIX = "numgap_feature_"
_CLASS = re.compile(rb"^[ \t]*class\s+(\w+)\s*\(([^)]*)", re.M)
_REGISTRATION = re.compile(rb"^[ \t]*@[\w.]*register_feature", re.M)
_ENGINE_OWN = ("/transformer_engine/debug/features", "/nvdlfw_inspect/debug_features")


def features_in(places: Iterable[str | os.PathLike[str]]) -> Iterator[tuple[Path, type[Feature]]]:
    for path in dict.fromkeys(file for place in places for file in _files(Path(place))):
        for kind in vars(_executed(path)).values():
            if not isinstance(kind, type) or kind.__module__ != _module_name(path):
                continue
            if issubclass(kind, Feature):
                yield path, kind
            elif engine_modules.is_registered(kind):
                yield path, adapted(kind)


def _files(place: Path) -> list[Path]:
    # Scripts for Transformer Engine name the folder of its own features, which are built in here.
    if f"/{place.as_posix()}".endswith(_ENGINE_OWN):
        return []
    place = place.expanduser().resolve()
    if place.is_file():
        return [place]
    if not place.is_dir():
        raise InputError(f"There is no feature folder {place}. Check the path.")
    script = Path(getattr(sys.modules.get("__main__"), "__file__", None) or place).resolve()
    found = []
    for folder, children, names in os.walk(place):
        children[:] = sorted(c for c in children if c[0] != "." and c != "site-packages")
        found += [Path(folder, name) for name in sorted(names) if re.fullmatch(r"[^.].*\.py", name)]
    return _defining({path: _source(path) for path in found if path != script and path.is_file()})


def _defining(sources: dict[Path, bytes]) -> list[Path]:
    """Returns the files that define a feature.

    A training script may lie beside them, and must not run.
    """
    classes = [
        (path, name, set(re.findall(rb"\w+", bases)))
        for path, text in sources.items()
        for name, bases in _CLASS.findall(text)
    ]
    names, paths = {b"Feature"}, {p for p, text in sources.items() if _REGISTRATION.search(text)}
    while derived := [entry for entry in classes if entry[2] & names]:
        names.update(name for _, name, _ in derived)
        paths.update(path for path, _, _ in derived)
        classes = [entry for entry in classes if entry not in derived]
    return [path for path in sources if path in paths]


def _source(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error


def _module_name(path: Path) -> str:
    return f"{MODULE_PREFIX}{zlib.crc32(os.fsencode(path)):08x}"


def _executed(path: Path) -> object:
    name = _module_name(path)
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(path)
    source = _source(path)
    sys.path.insert(0, str(path.parent))
    try:
        with engine_modules.standing_in():
            exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        line = lines[-1] if lines else getattr(error, "lineno", None)
        raise InputError(
            f"{path}:{line or 1}: Loading this feature file failed with {summarize(error)}. "
            "Mend it, or move it out of the folder."
        ) from error
    finally:
        sys.path.remove(str(path.parent))
    return module
