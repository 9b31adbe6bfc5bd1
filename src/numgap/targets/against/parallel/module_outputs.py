"""Records what each module returns, and its gradient. Hooks leave a parallel model as it runs."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from numgap.frontend.eager.module_calls import wrappable_modules
from numgap.results.source.provenance import SourceLine
from numgap.results.source.stack_frames import is_users_file
from numgap.targets.against.parallel.wrappers import plain_path


@dataclass
class ModuleOutput:
    module: str
    source: SourceLine | None
    """The line that called it."""
    tensor: Tensor
    gradient: Tensor | None = None


@contextlib.contextmanager
def recording(model: torch.nn.Module) -> Iterator[dict[str, ModuleOutput]]:
    """Yields the outputs in execution order, under names that all ranks give them."""
    found: dict[str, ModuleOutput] = {}
    seen, counts = WeakIdKeyDictionary(), Counter[str]()

    def record(path: str, module: Any, given: Any, result: Any) -> None:
        # Activation checkpointing runs modules again during the backward pass.
        if torch._C._current_autograd_node() is not None:
            return
        for tensor in pytree.tree_leaves(result):
            is_float = isinstance(tensor, Tensor) and tensor.is_floating_point()
            if not is_float or tensor.is_sparse or seen.get(tensor) == tensor._version:
                continue
            seen[tensor] = tensor._version
            name = f"{path or 'output'}#{counts[path]}".removesuffix("#0")
            counts[path] += 1
            found[name] = own = ModuleOutput(path, _caller(sys._getframe(1)), _copy(tensor))
            if tensor.requires_grad and not tensor.is_leaf:
                tensor.register_hook(functools.partial(_see_gradient, own))

    with contextlib.ExitStack() as hooks:
        for path, module in wrappable_modules(model).items():
            hook = functools.partial(record, plain_path(model, path))
            hooks.enter_context(module.register_forward_hook(hook))
        yield found


def _see_gradient(output: ModuleOutput, gradient: Tensor | None) -> None:
    output.gradient = None if gradient is None else _copy(gradient)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _caller(frame: FrameType | None) -> SourceLine | None:
    while frame is not None and not is_users_file(frame.f_code.co_filename):
        frame = frame.f_back
    is_own = frame is None or frame.f_globals.get("__name__", "").startswith("numgap.")
    return None if frame is None or is_own else SourceLine(frame.f_code.co_filename, frame.f_lineno)
