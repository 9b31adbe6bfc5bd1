"""Has a target build a program, or takes the build from the cache."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from numgap.errors import summarize
from numgap.pipeline.cache.build_cache import BuildCache, key_of
from numgap.storage.full_disk import noticing_full_disk
from numgap.storage.garbage import releasing_build_garbage
from numgap.storage.scratch import scratch_folder

_MOST_KEPT = 4


class Builder:
    def __init__(self, identity: list[object] | None, notes: list[str]) -> None:
        """`identity` is all that the builds depend on. Without it, none is cached."""
        self._identity, self._notes = identity, notes
        self._cache = None if identity is None else BuildCache.from_environment()
        self._variants: dict[str, tuple[Path, contextlib.ExitStack]] = {}

    def build_into(self, folder: Path, build: Callable[[Path], None], label: str = "") -> bool:
        """Whether the build came from the cache."""
        key = key_of([self._identity, label])
        if self._cache is not None and self._cache.restore(key, folder):
            return True
        with releasing_build_garbage(), noticing_full_disk():
            _on_large_stack(build, folder)
        if self._cache is not None:
            try:
                self._cache.store(key, folder)
            except OSError as error:
                note = f"The build was not cached ({summarize(error)})."
                self._notes += [note] if note not in self._notes else []
        return False

    @contextlib.contextmanager
    def variant(self, label: str, build: Callable[[Path], None]) -> Iterator[Path]:
        """Gives a further build. The last few are kept, since each window of data asks again."""
        if (kept := self._variants.pop(label, None)) is None:
            with contextlib.ExitStack() as stack:
                folder = stack.enter_context(scratch_folder())
                self.build_into(folder, build, label)
                kept = folder, stack.pop_all()
        self._variants[label] = kept
        yield kept[0]
        for oldest in list(self._variants)[:-_MOST_KEPT]:
            self._variants.pop(oldest)[1].close()

    def close(self) -> None:
        while self._variants:
            self._variants.popitem()[1][1].close()


def _on_large_stack(build: Callable[[Path], None], folder: Path) -> None:
    """CPython maps 16 KB for frames when a call needs it, and unmaps that when the call returns.

    A hot loop at such a border adds half to a lowering's time. This frame claims over half a
    megabyte, so it gets a whole one, and the rest of that holds all the frames below it.
    """
    build(folder)


_on_large_stack.__code__ = _on_large_stack.__code__.replace(co_stacksize=2**16)
