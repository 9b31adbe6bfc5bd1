"""A data set as calls of one model."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from numgap.ir.inputs import Inputs

_MOST_SPREAD = 32


@dataclass(frozen=True)
class Dataset:
    names: list[str]
    loaders: list[Callable[[], Inputs]]
    fingerprint: str
    notes: list[str]
    unroll: Callable[[Inputs], list[Inputs]] | None
    """Makes several calls of one sample, as a prompt's prefill and its decode steps."""

    def __len__(self) -> int:
        return len(self.names)

    def calls(self, number: int) -> list[Inputs]:
        inputs = self.loaders[number]()
        return [inputs] if self.unroll is None else self.unroll(inputs)

    def __iter__(self) -> Iterator[Inputs]:
        """Yields every call, and reads each anew."""
        return (call for number in range(len(self)) for call in self.calls(number))

    def part(self, numbers: Sequence[int]) -> Dataset:
        names, loaders = [self.names[n] for n in numbers], [self.loaders[n] for n in numbers]
        return dataclasses.replace(self, names=names, loaders=loaders)

    def spread(self) -> list[int]:
        """Returns a few samples from all over the data, which may be sorted."""
        count = min(len(self), _MOST_SPREAD)
        return [index * len(self) // count for index in range(count)]
