"""One forward and one backward pass, as every run with `--backward` makes them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from numgap.errors import InputError, NumgapError, summarize
from numgap.frontend.backward.draws import Draws, SharedDraws, seeded
from numgap.frontend.eager.tracer import aside
from numgap.ir.containers import opened
from numgap.ir.graph import Op, as_output
from numgap.ir.inputs import Inputs, flat_inputs
from numgap.ir.store import keep
from numgap.numerics.float_formats import LOW_PRECISION

Cotangents = Callable[[int, list[Tensor]], Sequence[Tensor | None]]
"""Takes a sample's number and its flattened outputs, and returns a gradient for each output."""


def random_projection(number: int, outputs: list[Tensor]) -> list[Tensor | None]:
    """The same seeded numbers for an output of the same position and size, exact in any format."""

    def drawn(position: int, like: Tensor) -> Tensor:
        values = torch.randn(like.shape, generator=torch.Generator().manual_seed(position + 1))
        # Neither these nor their sums over a batch come near the ends of float16.
        return keep(values.bfloat16().float() * 2.0 ** -round(math.log2(like.numel() or 1) / 4))

    return [drawn(*pair) if pair[1].is_floating_point() else None for pair in enumerate(outputs)]


@dataclass
class GradientPass:
    parameters: list[str]
    """The paths of the parameters that train."""
    inputs: list[int]
    """The positions of the flattened inputs whose gradient counts too."""
    loss: Callable[[Any], Any] | None = None
    cotangents: Cotangents = random_projection
    """They start the pass if there is no loss."""
    checks_functions: bool = False
    """A trace marks each result of a custom Function's backward, for it to be checked."""
    draws: Draws = field(default_factory=Draws)
    offsets: dict[str, float] | None = None
    """Added to each gradient that is zero but for rounding: the size of the values that cancel in
    it. Every SNR of that gradient is then against those. None until they are known."""

    @property
    def names(self) -> list[str]:
        return [*self.parameters, *(f"input {position}" for position in self.inputs)]

    @contextlib.contextmanager
    def opened(self, model: torch.nn.Module, given: Inputs) -> Iterator[list[Tensor]]:
        """Yields the tensors to differentiate, without gradients. They get theirs back after."""
        weights, inputs = dict(model.named_parameters(remove_duplicate=False)), flat_inputs(given)
        leaves: list[Tensor] = [weights[path] for path in self.parameters]
        leaves += [inputs[position].requires_grad_() for position in self.inputs]
        for weight in (weight for weight in leaves if not weight.is_leaf):
            # A copy of a TorchScript module has weights that are computed from the original's.
            weight.detach_().requires_grad_()
        earlier = [(weight, weight.grad) for weight in model.parameters()]
        model.zero_grad()
        try:
            # On a GPU, autograd's own threads would not see the run's tensor store.
            with seeded(), torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
                yield leaves
        finally:
            for weight, gradient in earlier:
                weight.grad = gradient

    def run(
        self,
        model: torch.nn.Module,
        given: Inputs,
        number: int,
        forward: Callable[..., Any] | None = None,
    ) -> tuple[Any, list[Tensor]]:
        """Returns the model's result and the gradients, from a run that nothing traces."""
        has_draws = bool(self.draws.shapes) or self.draws.part is not None
        with self.opened(model, given) as leaves:
            with SharedDraws(self.draws) if has_draws else contextlib.nullcontext():
                result = (model if forward is None else forward)(*given.args, **given.kwargs)
                propagate(*self.roots(result, number))
            return result, self.shifted(list(map(gradient_of, leaves)))

    def roots(self, result: Any, number: int) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the tensors that the backward pass starts from, and their gradients."""
        if self.loss is not None:
            outputs = [loss_of(self.loss, result)]
            with _disable_current_modes():
                given: Sequence[Tensor | None] = [torch.ones_like(outputs[0])]
        else:
            leaves = pytree.tree_leaves(opened(result))
            outputs = [as_output(x if isinstance(x, Tensor) else None) for x in leaves]
            with _disable_current_modes():
                given = self.cotangents(number, [output.detach() for output in outputs])
        pairs = zip(outputs, given, strict=True)
        used = [(y, gradient) for y, gradient in pairs if gradient is not None and y.requires_grad]
        with _disable_current_modes():
            return [y for y, _ in used], [_like(y, gradient) for y, gradient in used]

    def shifted(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(self.names, gradients, strict=True)
        return [self.shift(name)(gradient) for name, gradient in pairs]

    def shift(self, name: str) -> Shifted:
        return Shifted((self.offsets or {}).get(name, 0.0))


@dataclass(frozen=True)
class Shifted:
    """Makes an output of a gradient."""

    offset: float

    def __call__(self, gradient: Tensor) -> Tensor:
        gradient = as_output(gradient)
        if not self.offset:
            return gradient
        return gradient.to(torch.promote_types(gradient.dtype, torch.float32)) + self.offset


def is_vanishing(gradient: Op) -> bool:
    return isinstance(gradient.function, Shifted) and gradient.function.offset != 0


def propagate(roots: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
    """Runs the backward pass as a training loop does: into `.grad`, and outside autocast."""
    with torch.autocast(roots[0].device.type if roots else "cpu", enabled=False):
        torch.autograd.backward(roots, gradients)


def gradient_of(leaf: Tensor) -> Tensor:
    """A leaf that got no gradient has one of zeros."""
    if leaf.grad is None:
        with _disable_current_modes():
            return torch.zeros_like(leaf)
    return leaf.grad.to_dense() if leaf.grad.is_sparse else leaf.grad


def loss_of(loss: Callable[[Any], Any], result: Any) -> Tensor:
    """The loss gets half-precision outputs in float32, as it does in mixed-precision training."""

    def is_narrow(leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and leaf.dtype in LOW_PRECISION

    if pytree.tree_any(is_narrow, result):
        with aside():
            result = pytree.tree_map_only(is_narrow, Tensor.float, result)
    try:
        value = loss(result)
    except NumgapError:
        raise
    except Exception as error:
        raise InputError(
            f"The loss failed with {summarize(error)}\n"
            "It takes the model's output, and must return one number as a tensor."
        ) from error
    if not (isinstance(value, Tensor) and value.numel() == 1 and value.is_floating_point()):
        is_tensor = isinstance(value, Tensor)
        kind = f"{value.dtype} of shape {list(value.shape)}" if is_tensor else type(value).__name__
        raise InputError(
            f"The loss returns a {kind}. Return one float as a tensor, such as a mean."
        )
    return value


def _like(output: Tensor, gradient: Tensor) -> Tensor:
    is_plain = type(gradient) is Tensor
    return gradient.to(output.device, output.dtype, copy=True) if is_plain else gradient
