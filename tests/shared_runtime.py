"""Makes small comparisons cheap: importing the runtime and calibrating are most of their time."""

import contextlib
import dataclasses

import pytest
from torchao.quantization.pt2e import MinMaxObserver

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
    """Static int8 without the search of a histogram."""
    quantizer = target.XnnpackTarget().quantizer("int8")
    config = quantizer.global_config
    spec = dataclasses.replace(config.input_activation, observer_or_fake_quant_ctr=MinMaxObserver)
    return quantizer.set_global(
        dataclasses.replace(config, input_activation=spec, output_activation=spec)
    )
