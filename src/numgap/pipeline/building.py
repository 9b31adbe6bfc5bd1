"""Has a target build a program, or takes the build from the cache."""

from __future__ import annotations

import contextlib
import inspect
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from numgap.errors import summarize
from numgap.pipeline.cache import BuildCache, key_of
from numgap.pipeline.memory import collector_paused, on_roomy_stack, release_garbage

_MOST_KEPT = 4


class Builder:
    def __init__(self, identity: list[object] | None, notes: list[str]) -> None:
        """`identity` is all that the builds depend on. Without it, none is cached."""
        self._identity, self._notes = identity, notes
        self._cache = None if identity is None else BuildCache.from_environment()
        self._variants: dict[str, tempfile.TemporaryDirectory[str]] = {}

    def build_into(self, folder: Path, build: Callable[[Path], None], label: str = "") -> bool:
        """Whether the build came from the cache."""
        key = key_of([self._identity, label])
        if self._cache is not None and self._cache.restore(key, folder):
            return True
        with collector_paused():
            on_roomy_stack(lambda: build(folder))
        release_garbage()
        if self._cache is not None:
            try:
                self._cache.store(key, folder)
            except OSError as error:
                note = f"The build was not cached ({summarize(error)})."
                self._notes += [note] if note not in self._notes else []
        return False

    @contextlib.contextmanager
    def variant(self, label: str, build: Callable[[Path], None]) -> Iterator[Path]:
        """The last few are kept, since each part of a data set asks for them again."""
        if (folder := self._variants.pop(label, None)) is None:
            folder = tempfile.TemporaryDirectory(prefix="numgap-")
            self.build_into(Path(folder.name), build, label)
        self._variants[label] = folder
        yield Path(folder.name)
        for oldest in list(self._variants)[:-_MOST_KEPT]:
            self._variants.pop(oldest).cleanup()

    def close(self) -> None:
        while self._variants:
            self._variants.popitem()[1].cleanup()


def code_of(kind: type) -> str | None:
    """A target that is being written changes without a new version."""
    try:
        return Path(inspect.getfile(kind)).read_text(encoding="utf-8", errors="replace")
    except (OSError, TypeError):
        return None
