"""Loads MODEL: a Python file that defines `build()`, or a `.pt2` file."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import itertools
import linecache
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from numgap.errors import InputError, NumgapError, summarize
from numgap.loading.model_spec import ModelSpec, as_samples, spec_of
from numgap.loading.pt2 import load_pt2
from numgap.storage.limits import MODEL_FILE, read_within

_module_numbers = itertools.count()
_open_folders: list[Path] = []


@contextlib.contextmanager
def open_model(path: Path, inputs: object = None) -> Iterator[ModelSpec]:
    """Loads the model. While this is open, the file's hooks can import the files beside it."""
    if not path.is_file():
        raise InputError(
            f"There is no file {path}. MODEL is a Python file, a .pt2 file or hf:NAME."
        )
    if path.suffix.lower() == ".pt2":
        yield spec_of(load_pt2(path), inputs, str(path))
        return
    if path.suffix.lower() != ".py":
        raise InputError(
            f"{path} is neither a .py nor a .pt2 file. Write a Python file whose build() loads "
            "your model and returns (model, example_inputs)."
        )
    folder = str(path.resolve().parent)
    # A model that is open already may have neighbours of the same names.
    hidden = {name: sys.modules.pop(name) for name in _namesakes(Path(folder))}
    earlier = set(sys.modules)
    sys.path.insert(0, folder)
    _open_folders.append(Path(folder))
    importlib.invalidate_caches()
    try:
        yield _load_python(path)
    finally:
        _open_folders.remove(Path(folder))
        # The next model may have neighbours of the same names, or these may be edited.
        for name in [n for n in sys.modules.keys() - earlier if _is_from(Path(folder), n)]:
            del sys.modules[name]
        with contextlib.suppress(ValueError):
            sys.path.remove(folder)
        sys.modules.update(hidden)


def _namesakes(folder: Path) -> list[str]:
    """The modules of other open models that this folder has a file or a package for too."""
    others = [other for other in _open_folders if other != folder]
    names = (name for name in list(sys.modules) if any(_is_from(other, name) for other in others))
    tops = ((name, folder / name.partition(".")[0]) for name in names)
    return [name for name, top in tops if top.is_dir() or top.with_suffix(".py").is_file()]


def _is_from(folder: Path, module: str) -> bool:
    top = module.partition(".")[0]
    attributes = getattr(sys.modules.get(top), "__dict__", {})
    places = [attributes.get("__file__"), *(attributes.get("__path__") or ())]
    return bool({str(folder / top), str(folder / f"{top}.py")} & set(map(str, places)))


def _load_python(path: Path) -> ModelSpec:
    module = _execute(path)

    def hook(name: str) -> Callable[..., Any] | None:
        function = getattr(module, name, None)
        if function is not None and not callable(function):
            raise InputError(
                f"{path} sets `{name}` to a value of type {type(function).__name__}. numgap "
                f"calls {name}(), so make it a function, or rename it if it means something else."
            )
        return function

    def call(name: str, convert: Callable[[Any], Any] = lambda value: value) -> Any:
        function = hook(name)
        with _users_code(path, f"{name}()"):
            return None if function is None else convert(function())

    if hook("build") is None:
        raise InputError(
            f"{path} defines no build(). Add one that returns (model, example_inputs)."
        )
    # It is needed only for some data, so another use of the name is no mistake.
    preprocess = getattr(module, "preprocess", None)
    built = call("build")
    if not isinstance(built, tuple | list) or len(built) != 2:
        raise InputError(
            f"build() in {path} returned a value of type {type(built).__name__}. "
            "Return the pair (model, example_inputs)."
        )
    return dataclasses.replace(
        spec_of(built[0], built[1], str(path)),
        samples=call("samples", as_samples),
        dynamic_shapes=call("dynamic_shapes"),
        quantizer=functools.wraps(own)(lambda: call("quantizer"))
        if (own := hook("quantizer"))
        else None,
        lower=hook("lower"),
        metric=hook("metric"),
        loss=getattr(module, "loss", None),
        preprocess=preprocess if callable(preprocess) else None,
    )


def _execute(path: Path) -> types.ModuleType:
    # Compiled from source each time: cached bytecode can miss an edit made within a second.
    module = types.ModuleType(f"numgap_model_{next(_module_numbers)}")
    module.__file__ = str(path.resolve())
    sys.modules[module.__name__] = module
    linecache.checkcache(module.__file__)
    with _users_code(path, "Running the file"):
        source = read_within(path, MODEL_FILE)
        if b"\0" in source:
            raise InputError(f"{path} is not text that Python can run. Save it as UTF-8.")
        exec(compile(source, module.__file__, "exec", dont_inherit=True), module.__dict__)
    return module


@contextlib.contextmanager
def _users_code(path: Path, activity: str) -> Iterator[None]:
    try:
        yield
    except NumgapError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path.resolve())]
        place = f"{path}:{lines[-1]}" if lines else str(path)
        raise InputError(
            f"{activity} failed at {place} with {summarize(error)}\nMend the file and run again."
        ) from error
