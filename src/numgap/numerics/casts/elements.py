"""The formats of single elements, and rounding to them."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

FLOAT32_MANTISSA_BITS = 23
FLOAT32_BIAS = 127
FLOAT32_EXPONENT_MASK = 0xFF << FLOAT32_MANTISSA_BITS


@dataclass(frozen=True)
class ElementFormat:
    name: str
    largest: float
    mantissa_bits: int
    min_exponent: int
    """That of the smallest normal value. Below it the values are evenly spaced."""

    @property
    def smallest(self) -> float:
        """The smallest positive value."""
        return 2.0 ** (self.min_exponent - self.mantissa_bits)


E4M3 = ElementFormat("E4M3", 448.0, mantissa_bits=3, min_exponent=-6)
E5M2 = ElementFormat("E5M2", 57344.0, mantissa_bits=2, min_exponent=-14)
E2M1 = ElementFormat("E2M1", 6.0, mantissa_bits=1, min_exponent=0)
# A symmetric integer is a float whose values are all subnormal.
INT8 = ElementFormat("INT8", 127.0, mantissa_bits=7, min_exponent=7)
INT4 = ElementFormat("INT4", 7.0, mantissa_bits=3, min_exponent=3)


def rounded(
    values: Tensor, element: ElementFormat, generator: torch.Generator | None = None
) -> Tensor:
    """Returns the nearest values of the format, ties to even, as float32.

    `values` are read as float32.

    Infinities saturate, NaN stays NaN and zero keeps its sign. With a generator, each value goes to
    one of its two neighbours at random, so that it is right on average.
    """
    clamped = values.detach().float().clamp(-element.largest, element.largest)
    spacing = _spacing(clamped, element)
    # The spacing is a power of two, so dividing by it and multiplying back are exact.
    steps = clamped.div_(spacing)
    if generator is None:
        return steps.round_().mul_(spacing)
    chance = torch.empty_like(steps, device=generator.device).uniform_(generator=generator)
    magnitude = steps.abs()
    below = magnitude.floor()
    goes_up = magnitude.sub_(below).gt_(chance.to(steps.device))
    return below.add_(goes_up).copysign_(steps).mul_(spacing)


def _spacing(values: Tensor, element: ElementFormat) -> Tensor:
    """Returns the distance between the format's values around each of these."""
    exponents = values.view(torch.int32) & FLOAT32_EXPONENT_MASK
    exponents.clamp_(min=(element.min_exponent + FLOAT32_BIAS) << FLOAT32_MANTISSA_BITS)
    return exponents.sub_(element.mantissa_bits << FLOAT32_MANTISSA_BITS).view(torch.float32)
