"""The callback for Lightning's `Trainer`."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from numgap.callbacks.base import TrainerWatch
from numgap.errors import require

# Lightning comes under two names, and each one's trainer takes only callbacks of its own class.
_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_in_use = [name for name in _PACKAGES if name in sys.modules] or [*filter(find_spec, _PACKAGES)]
if not _in_use:
    require("lightning", extra="lightning", purpose="LightningCallback")
_bases: Any = [import_module(_PACKAGES[name]).Callback for name in _in_use]


class LightningCallback(TrainerWatch, *_bases):  # type: ignore[misc]
    """Watches the `LightningModule`. It takes the arguments of `numgap.watch`, but for the model.

    A step ends with each batch in which an optimizer has stepped.
    """

    _updates = _step = 0
    """The trainer's `global_step`, in which each optimizer's step counts, and the step after it."""

    def state_dict(self) -> dict[str, int]:
        return {"updates": self._updates, "step": self._step}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self._updates, self._step = state_dict["updates"], state_dict["step"]

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._updates != trainer.global_step:
            self._updates = trainer.global_step
            self._step = trainer.global_step // max(len(trainer.optimizers), 1)
        self._begin(pl_module, self._step)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        self._enter_batch()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        ends_step = trainer.global_step != self._updates
        self._updates, self._step = trainer.global_step, self._step + ends_step
        self._leave_batch(ends_step=ends_step)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end()
