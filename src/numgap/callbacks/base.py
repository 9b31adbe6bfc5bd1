"""What the trainers' callbacks share: a watcher that records only inside a training batch."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import weakref
from pathlib import Path
from typing import Any

from torch import nn

from numgap.api.watch import WatchOptions, load_config, start_watcher, watch
from numgap.training.watcher import Watcher

_open: weakref.WeakSet[Watcher] = weakref.WeakSet()
"""Watchers of callbacks. A trainer that raises may never tell its callback that it has ended."""


class TrainerWatch:
    watcher: Watcher | None
    """That of the latest training, with its `events` and `first_nan`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Takes the arguments of `numgap.watch`, but for the model."""
        given = inspect.signature(watch).bind(None, *args, **kwargs)
        given.apply_defaults()
        del given.arguments["model"]
        self._options = WatchOptions(**given.arguments, may_follow_optimizer=False)
        # A mistake shows here, and not after the data and the model have loaded.
        load_config(self._options.config, self._options.feature_dirs)
        self.watcher = None
        self._pause = contextlib.ExitStack()

    def __getstate__(self) -> dict[str, Any]:
        """A trainer that spawns its ranks pickles its callbacks."""
        return vars(self) | {"watcher": None, "_pause": contextlib.ExitStack()}

    def _begin(self, model: nn.Module, step: int) -> None:
        """`step` is the number of updates that the trainer has behind it."""
        self._end()
        options = self._options
        folder = options.log_dir and Path(options.log_dir).expanduser().absolute()
        for abandoned in [each for each in _open if folder and each._run.folder == folder]:
            abandoned.close()
        first = step if options.start_step is None else options.start_step
        self.watcher = start_watcher(model, dataclasses.replace(options, start_step=first))
        _open.add(self.watcher)
        self._leave_batch()

    def _enter_batch(self) -> None:
        self._pause.close()

    def _leave_batch(self, *, ends_step: bool = False) -> None:
        """Whatever runs until the next batch, such as an evaluation, is not recorded."""
        if self.watcher is not None:
            self._pause.close()
            if ends_step:
                self.watcher.step()
            self._pause.enter_context(self.watcher.paused())

    def _end(self) -> None:
        self._pause.close()
        if self.watcher is not None:
            self.watcher.close()
