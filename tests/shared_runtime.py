"""Makes small comparisons cheap: importing the runtime and annotating are most of their time."""

import contextlib

import pytest

from numgap.targets.child import Child
from numgap.targets.executorch import target


@contextlib.contextmanager
def shared_runtime():
    """All ExecuTorch targets use one child process."""
    child = Child("numgap.targets.executorch.runner")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(target, "Child", lambda module: child)
        patch.setattr(target.PortableTarget, "__exit__", lambda *arguments: None)
        yield
    child.stop()


def quick_quantizer():
    """Static int8 without the patterns of batch norms in training, which take seconds to trace."""
    quantizer = target.XnnpackTarget().quantizer("int8")
    quantizer.SUPPORTED_PATTERNS = [p for p in quantizer.SUPPORTED_PATTERNS if "_bn" not in p.name]
    return quantizer
