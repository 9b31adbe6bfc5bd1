"""The callback for the `Trainer` of transformers."""

from __future__ import annotations

from typing import Any

from numgap.callbacks.base import TrainerWatch
from numgap.errors import require

require("transformers", extra="hf", purpose="TransformersCallback")

from transformers import TrainerCallback  # noqa: E402


class TransformersCallback(TrainerWatch, TrainerCallback):
    """Watches the trainer's model. It takes the arguments of `numgap.watch`, but for the model.

    A step is one update, with all its micro-batches. Its number is the `global_step` before it.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._begin(kwargs["model"], state.global_step)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._enter_batch()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._leave_batch(ends_step=True)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end()
