"""Keeps a long run's totals beside the cached builds, so that the same command can resume it."""

from __future__ import annotations

import contextlib
import hashlib
import json
import time
from dataclasses import dataclass, field
from typing import Self

from numgap.analysis.aggregate.accumulator import Accumulator
from numgap.errors import InputError
from numgap.pipeline.cache.build_cache import PRIVATE, BuildCache, key_of
from numgap.results import strict_json
from numgap.storage.atomic_file import write_whole

_SECONDS_BETWEEN_SAVES = 10


@dataclass
class _SavedProgress:
    windows: int = 0
    totals: Accumulator = field(default_factory=Accumulator)


class Progress:
    def __init__(self, identity: list[object] | None) -> None:
        """Without an `identity`, nothing is kept."""
        self._state, self._saved_at, self._path = _SavedProgress(), time.monotonic(), None
        if identity is not None:
            self._cache = BuildCache.from_environment()
            self._path = self._cache.progress_file(key_of(identity))
            with contextlib.suppress(OSError, ValueError):
                digest, _, text = self._path.read_bytes().partition(b"\n")
                if digest == _digest(text):
                    self._state = strict_json.structure(json.loads(text), _SavedProgress)

    @property
    def windows(self) -> int:
        return self._state.windows

    @property
    def totals(self) -> Accumulator:
        return self._state.totals

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._save()

    def add(self, window: Accumulator) -> None:
        # A new state, so that an interrupt cannot leave half of a window in it.
        state = _SavedProgress(self.windows + 1)
        state.totals.add(self.totals)
        state.totals.add(window)
        self._state = state
        if time.monotonic() > self._saved_at + _SECONDS_BETWEEN_SAVES:
            self._save()

    def forget(self) -> None:
        if self._path is not None:
            with contextlib.suppress(OSError):
                self._path.unlink()

    def _save(self) -> None:
        self._saved_at = time.monotonic()
        if self._path is not None and self.windows:
            # A cache that cannot be written costs only the means to resume.
            with contextlib.suppress(InputError, OSError):
                self._cache.make_private()
                text = strict_json.dumps(self._state, indent=None).encode()
                write_whole(self._path, b"", [_digest(text), b"\n", text], PRIVATE)


def _digest(text: bytes) -> bytes:
    """A damaged digit would still be JSON, and would change the figures."""
    return hashlib.sha256(text).hexdigest().encode()
