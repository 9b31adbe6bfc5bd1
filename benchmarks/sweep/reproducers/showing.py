"""Holds a runtime's result against PyTorch's, for the cases that the command line names."""

import copy
import logging
import sys
import warnings
from importlib.metadata import version

import torch


class Case(torch.nn.Module):
    """`function` gets the `layers`, which may be tensors, and then the inputs."""

    def __init__(self, function, *inputs, layers=(), calls=1):
        super().__init__()
        self.function, self.count = function, len(layers)
        self.calls = [inputs] * calls
        for number, layer in enumerate(layers):
            if type(layer) is torch.Tensor:
                self.register_buffer(f"layer{number}", layer)
            else:
                setattr(self, f"layer{number}", layer)
        self.eval()

    def forward(self, *inputs):
        return self.function(*(getattr(self, f"layer{n}") for n in range(self.count)), *inputs)


def filled(layer, **values):
    for name, value in values.items():
        getattr(layer, name).data.copy_(torch.as_tensor(value))
    return layer


def eager(model, calls):
    return [model(*copy.deepcopy(inputs)).clone() for inputs in calls]


def show(cases, run, *packages, tolerance=1e-5):
    """Exits with 1 while any last call differs. `tolerance` is a part of the largest result."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(", ".join(f"{name} {version(name)}" for name in ("torch", *packages)))
    differs = False
    for name in sys.argv[1:] or cases:
        case = cases[name]
        with torch.no_grad():
            expected = eager(copy.deepcopy(case), case.calls)[-1]
            actual = run(case, copy.deepcopy(case.calls))[-1]
        differs |= _differs(name, expected, torch.as_tensor(actual), tolerance)
    sys.exit(int(differs))


def _differs(name, expected, actual, tolerance):
    if expected.shape != actual.shape:
        print(f"{name}: DIFFERS, the shape is {list(actual.shape)} for {list(expected.shape)}")
        return True
    expected, actual = expected.double().flatten(), actual.double().flatten()
    error = (expected - actual).abs().nan_to_num(torch.inf, torch.inf)
    error[(expected == actual) | (expected.isnan() & actual.isnan())] = 0
    at = error.argmax()
    differs = bool(error[at] > tolerance * expected.nan_to_num(0, 0, 0).abs().max())
    verdict = "DIFFERS" if differs else "agrees"
    print(f"{name}: {verdict}, {actual[at]:.8g} for {expected[at]:.8g} at element {at}")
    return differs
