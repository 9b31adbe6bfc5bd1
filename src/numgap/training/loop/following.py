"""Ends a step after each update, for a loop that never calls the watcher's `step()`."""

from __future__ import annotations

import gc
import weakref
from collections import Counter
from typing import Any

from torch.optim import Optimizer

from numgap.training.loop.parameters import ModelParameters

# An optimizer that sits out this many updates of another is no longer waited for.
_MOST_UPDATES = 8


class StepFollower:
    """Tells when every optimizer of the model has had its turn."""

    def __init__(self, parameters: ModelParameters) -> None:
        self._parameters = parameters
        self._updates: Counter[int] = Counter()
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._has_searched = self._was_scaled = False

    @property
    def steps_taken(self) -> int:
        """The steps that the current one stands for, if it waited for an optimizer in vain."""
        return _MOST_UPDATES if max(self._updates.values(), default=0) >= _MOST_UPDATES else 1

    def begin_step(self) -> None:
        self._updates.clear()
        self._was_scaled = False

    def note_update(self, optimizer: Any) -> bool:
        """Returns whether the update counts. None stands for a loss scaler's.

        That ends the step, also one whose update it has skipped. An optimizer with none of the
        model's parameters counts if no other has any, as with float32 master copies.
        """
        if optimizer is None:
            self._was_scaled = True
            return True
        if not self._parameters.of_optimizer(optimizer):
            self._find_other_optimizers()
            if any(map(self._parameters.of_optimizer, self._optimizers)):
                return False
        self._optimizers.add(optimizer)
        self._updates[id(optimizer)] += 1
        return True

    def is_step_over(self) -> bool:
        if self._was_scaled or not self._updates:
            return self._was_scaled
        self._find_other_optimizers()
        waiting = {each for each in self._optimizers if id(each) not in self._updates}
        if self.steps_taken == 1:
            return not waiting
        self._optimizers -= waiting
        return True

    def _find_other_optimizers(self) -> None:
        """In a GAN, the generator's update is still to come when the discriminator's is over.

        One that shares a parameter with an optimizer at work is left over from an earlier phase.
        """
        if self._has_searched:
            return
        self._has_searched = True
        taken = {key for optimizer in self._optimizers for key in _keys(optimizer)}
        left = {id(p.tensor) for p in self._parameters.current() if p.tensor.requires_grad} - taken
        others = (x for x in gc.get_objects() if issubclass(type(x), Optimizer)) if left else ()
        # A trainer's wrapper has no groups of its own, and no step that is seen.
        own = (other for other in others if "param_groups" in vars(other))
        self._optimizers.update(x for x in own if left & _keys(x) and not taken & _keys(x))


def _keys(optimizer: Any) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
