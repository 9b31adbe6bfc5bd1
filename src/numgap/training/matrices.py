"""Finds the weights that a module's own code may multiply by, before it has run."""

from __future__ import annotations

import dis
import functools
import inspect
import re
from typing import Any, NamedTuple

from torch import Tensor, nn

_NO_PRODUCTS, _HAS_PRODUCTS = re.compile("Embed|Norm"), re.compile("Linear|MLP")
_NO_WEIGHT = re.compile("bias|embed|token|table|(^|_)pos")
_POSITIONS = re.compile("pos|wpe|rel")
_PROPERTIES = {"dtype", "device", "shape", "size", "data", "is_cuda", "requires_grad"}


class HeldMatrix(NamedTuple):
    holder: nn.Module
    name: str
    weight: Tensor


def matrices_of(module: nn.Module) -> dict[str, Tensor]:
    """Returns those of the module's own parameters that look like the weights of products."""
    kinds = " ".join(kind.__name__ for kind in type(module).__mro__)
    if _NO_PRODUCTS.search(kinds) and not _HAS_PRODUCTS.search(kinds):
        return {}
    return {
        name: weight
        for name, weight in module._parameters.items()
        if weight is not None and not nn.parameter.is_lazy(weight) and not _NO_WEIGHT.search(name)
        if weight.is_floating_point() and weight.dim() >= 2
        if weight.dim() == 2 or len(weight) > 1
    }


def product_weights(module: nn.Module) -> dict[str, HeldMatrix]:
    """Returns them by the names that their layers get below the module.

    As in Transformer Engine, `fc1_weight` gives `fc1`, and a grouped `weight0` gives `gemm_0`.
    """
    # The products of torch's own modules, such as an LSTM's, are inside one operator.
    if _is_torchs(type(module).forward):
        return {}
    highest = 2 if "Conv" in type(module).__name__ or hasattr(module, "kernel_size") else 3
    found = {}
    for name, weight in matrices_of(module).items():
        key = re.sub(r"^weight(?=\d+$)", "gemm_", name) if hasattr(module, "num_gemms") else name
        short = key.removesuffix("_weight")
        found[key if short in module._modules else short] = HeldMatrix(module, name, weight)
    kind: Any = type(module)
    reads, calls = _uses_of_children(kind)
    for key, child in module.named_children():
        if isinstance(child, nn.ParameterList | nn.ParameterDict):
            found |= {f"{key}.{n}": HeldMatrix(child, n, x) for n, x in matrices_of(child).items()}
        elif key in reads and (taken := child._parameters.get("weight")) is not None:
            if isinstance(child, nn.Embedding) and not _POSITIONS.search(key):
                found[f"{key}.gemm"] = HeldMatrix(child, "weight", taken)
            elif isinstance(child, nn.Linear) and key not in calls:
                found[key] = HeldMatrix(child, "weight", taken)
    return {
        key: held
        for key, held in found.items()
        if not nn.parameter.is_lazy(held.weight) and held.weight.dim() <= highest
    }


def _is_torchs(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith("torch.")


@functools.cache
def _uses_of_children(kind: type) -> tuple[set[str], set[str]]:
    """Returns the attributes whose `weight` the class's code takes, and those that it uses whole.

    That finds a tied head, `F.linear(x, self.embedding.weight)`, for which no module is called.
    """
    reads, calls = set(), set()
    methods = (
        inspect.unwrap(member)
        for each in kind.__mro__
        for name, member in vars(each).items()
        if inspect.isfunction(member)
        and not _is_torchs(member)
        and re.search("forward|logit|head", name)
    )
    for code in filter(None, (getattr(method, "__code__", None) for method in methods)):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        names = [s.argval if s.opname in ("LOAD_ATTR", "LOAD_METHOD") else None for s in steps]
        for name, member, further in zip(names, names[1:], [*names[2:], None], strict=False):
            if name and member is None:
                calls.add(name)
            elif name and member == "weight" and further not in _PROPERTIES:
                reads.add(name)
    return reads, calls
