"""MIL's operators in torch, by their documented semantics.

Each function has the name and the parameters of its operator. Floats arrive as float32 and
integers as int64, and the interpreter rounds the results to their declared types. A parameter
that is annotated as a Python type gets one in place of a tensor.
"""

from collections.abc import Callable
from typing import Any

from numgap.targets.coreml.simulator.ops import (
    elementwise,
    indexing,
    layers,
    reductions,
    resizing,
    shapes,
    weights,
)

OPERATORS: dict[str, Callable[..., Any]] = {
    name: function
    for module in (elementwise, indexing, layers, reductions, resizing, shapes, weights)
    for name, function in module.OPERATORS.items()
}
