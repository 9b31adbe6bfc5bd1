"""MIL's operators in torch, by their documented semantics.

Each public function in these modules is an operator, with MIL's name and parameters. Floats arrive
as float32 and integers as int64, and the interpreter rounds the results to their declared types. A
parameter that is annotated as a Python type gets one in place of a tensor.
"""

import inspect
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

OPERATORS: dict[str, Callable[..., Any]] = elementwise.ARITHMETIC | reductions.REDUCTIONS
OPERATORS |= {
    name: function
    for module in (elementwise, indexing, layers, reductions, resizing, shapes, weights)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if function.__module__ == module.__name__ and name[0] != "_" and name != "per_channel"
}
