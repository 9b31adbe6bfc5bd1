"""The base of a second implementation that shows its own tensors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from numgap.targets.base import Job, Target

if TYPE_CHECKING:
    from numgap.ir.inputs import Inputs
    from numgap.ir.raw_trace import RawTrace
    from numgap.results.workload import Task


class OpenTarget(Target):
    """It was made without numgap, and shares no names with the model. Pass it as `against`."""

    name = "against"
    exports = False
    lowers_precision = True
    label = ""
    """What the result calls it."""
    task: Task | None = None
    """How to read its first output, if the user does not say."""
    is_file = False
    """It was named by a path, which may be that of another model altogether."""
    is_built_here = False
    """`build` makes it of the model, so it is a target and no second implementation."""
    excludes_nodes = False
    """Its quantizer can leave out nodes by their names."""

    def build(self, job: Job) -> None:
        """Load the other side. It is called once, before `observe`."""

    def observe(self, samples: Sequence[Inputs]) -> Iterable[RawTrace]:
        """Run the samples in order, from the first state, and give a trace of each call.

        A sample has the `args` and the `kwargs` that the model gets.
        """
        raise NotImplementedError
