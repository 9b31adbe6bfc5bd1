"""Gives every run of a model in training mode the same random numbers.

Each random operator takes one key from torch's generator, and draws from that key in float32 and
in row-major order. So its numbers depend on no format or memory layout, and activation
checkpointing, which restores the generator, gets the same ones again.
"""

from __future__ import annotations

import contextlib
import math
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass

from numgap.errors import InputError

aten = torch.ops.aten

# These fill a tensor of the first one's shape, whatever that holds.
_FILLING = frozenset(
    f"aten::{name}"
    for name in ("bernoulli_", "exponential_", "normal_", "rand_like", "randn_like", "uniform_")
)


@dataclass
class Draws:
    """What the model drew, for another run to follow."""

    shapes: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """By key."""
    part: tuple[int, int, int] | None = None
    """Set on a second implementation: which part of the batch it has, of how many, and its index
    among the ranks that have the same part."""
    strays: list[tuple[int, ...]] = field(default_factory=list)
    """The shapes that a second implementation drew, and the model did not."""
    followed: set[int] = field(default_factory=set)
    """The keys that it drew from."""


def is_random(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
        return False
    given = _named(func, args, kwargs)
    takes_dropout = any(each.name == "dropout_p" for each in func._schema.arguments)
    if takes_dropout and given.get("dropout_p"):
        raise InputError(
            f"{func._schema.name} draws its dropout mask inside the kernel, so no other run can "
            "get the same one. Set that dropout to 0, or run on the CPU."
        )
    return not takes_dropout and False not in (given.get("train"), given.get("training"))


def dropout_by_mask(tensor: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """Computes `native_dropout` with the draw that eager dropout makes on a CPU."""
    mask = torch.empty_like(tensor).bernoulli_(1 - p)
    return tensor * mask * (1 / (1 - p) if p < 1 else 0.0), mask.bool()


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    """Starts torch's, Python's and NumPy's generators from a fixed seed, and restores them."""
    python, arrays = random.getstate(), numpy.random.get_state()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        random.seed(0)
        numpy.random.seed(0)
        try:
            yield
        finally:
            random.setstate(python)
            numpy.random.set_state(arrays)


def eager_generator(draws: Draws) -> contextlib.AbstractContextManager[Any]:
    """Makes what Inductor compiles meanwhile draw through torch's operators."""
    if not (draws.shapes and "torch._dynamo" in sys.modules):
        return contextlib.nullcontext()
    from torch._inductor import config

    return config.patch(fallback_random=True)


class SharedDraws(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, draws: Draws) -> None:
        super().__init__()
        self._draws = draws

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_random(func, args, kwargs):
            return func(*args, **kwargs)
        if pytree.tree_any(is_traceable_wrapper_subclass, (args, kwargs)):
            # A DTensor comes back here with its local part.
            return NotImplemented
        if func is aten.native_dropout.default:
            with self:
                return dropout_by_mask(*args, **kwargs)
        generator = kwargs.get("generator")
        device = generator.device if generator else "cpu"
        key = int(torch.randint(2**62, (), generator=generator, device=device))
        kwargs = kwargs | {"generator": None} if generator else kwargs
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(key)
            return self._draw(func, args, kwargs, key)

    def _draw(self, func: Any, args: Any, kwargs: dict[str, Any], key: int) -> Any:
        tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        # Inductor turns an operator in place into its pure form.
        func = aten.bernoulli_.float if (is_pure := func is aten.bernoulli.p) else func
        if func._schema.name in _FILLING and len(tensors) == 1 and args[0].is_floating_point():
            own = tuple(args[0].shape)
            whole = self._shape_for(key, own)
            plain = {k: v for k, v in kwargs.items() if k not in ("dtype", "device")}
            drawn = func(torch.empty(whole, dtype=torch.float32), *args[1:], **plain)
            is_in_place = func._schema.is_mutable and not is_pure
            result = (
                args[0] if is_in_place else torch.empty_like(args[0], dtype=kwargs.get("dtype"))
            )
            return result.copy_(self._own_part(drawn, own))
        if not tensors and func._schema.name in ("aten::rand", "aten::randn"):
            own = tuple(args[0])
            drawn = func.overloadpacket(self._shape_for(key, own), dtype=torch.float32)
            dtype = kwargs.get("dtype") or torch.get_default_dtype()
            return self._own_part(drawn, own).to(kwargs.get("device"), dtype).contiguous()
        if func._schema.is_mutable or not tensors or not tensors[0].is_floating_point():
            result = func(*args, **kwargs)
        else:
            wide, options = pytree.tree_map_only(Tensor, _canonical, (args, kwargs))
            result = func(*wide, **options)
            is_float = result.is_floating_point()
            result = result.to(tensors[0].device, tensors[0].dtype if is_float else result.dtype)
        own = tuple(pytree.tree_leaves(result)[0].shape)
        if self._shape_for(key, own) != own:
            self._draws.strays.append(own)
        return result

    def _shape_for(self, key: int, own: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the shape to draw: the model's, if this one is a part or a form of that."""
        draws = self._draws
        if draws.part is None:
            draws.shapes.setdefault(key, own)
            return own
        whole = draws.shapes.get(key)
        draws.followed.add(key)
        if whole is not None and (math.prod(whole) == math.prod(own) or _divides(own, whole)):
            return whole
        draws.strays.append(own)
        return own

    def _own_part(self, drawn: Tensor, own: tuple[int, ...]) -> Tensor:
        if drawn.numel() == math.prod(own):
            is_permuted = sorted(own) == sorted(drawn.shape) and len(set(own)) == len(own)
            order = [drawn.shape.index(size) for size in own] if is_permuted else None
            return drawn.permute(order) if order else drawn.reshape(own)
        assert self._draws.part is not None
        row, parts, column = self._draws.part
        for dim, size in enumerate(own):
            if size != drawn.shape[dim]:
                # The first dimension that is divided is the batch, if anything divides that.
                index, parts = (row if parts > 1 else column), 1
                drawn = drawn.narrow(dim, index % (drawn.shape[dim] // size) * size, size)
        return drawn


def _divides(own: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    sizes = zip(own, whole, strict=False)
    return len(own) == len(whole) and all(part and size % part == 0 for part, size in sizes)


def _canonical(tensor: Tensor) -> Tensor:
    return (tensor.float() if tensor.is_floating_point() else tensor).cpu().contiguous()


def _named(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    names = (each.name for each in func._schema.arguments)
    return dict(zip(names, args, strict=False)) | kwargs
