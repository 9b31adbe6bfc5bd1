"""A data set as calls of one model."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numgap.errors import InputError, summarize
from numgap.ir.inputs import Inputs
from numgap.loading.data import media
from numgap.loading.data.fitting import Fitter
from numgap.loading.data.records import Arrays, Raw
from numgap.loading.data.sources import DataSource

if TYPE_CHECKING:
    from numgap.loading.model_spec import ModelSpec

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
        """Every call, read anew."""
        return (call for number in range(len(self)) for call in self.calls(number))

    def part(self, numbers: Sequence[int]) -> Dataset:
        names, loaders = [self.names[n] for n in numbers], [self.loaders[n] for n in numbers]
        return dataclasses.replace(self, names=names, loaders=loaders)

    def spread(self) -> list[int]:
        """A few samples from all over the data, which may be sorted."""
        count = min(len(self), _MOST_SPREAD)
        return [index * len(self) // count for index in range(count)]


def dataset_of(source: DataSource, spec: ModelSpec, *, exports: bool) -> Dataset:
    from torch.export import ExportedProgram

    is_dynamic = spec.dynamic_shapes is not None or isinstance(spec.model, ExportedProgram)
    fitter = Fitter(
        spec.model,
        spec.example,
        is_static=exports and not is_dynamic,
        takes_batches=is_dynamic and spec.unroll is None,
    )
    samples: list[tuple[str, Callable[[], Inputs]]] = []
    for record in source.records:
        if isinstance(record, Arrays):
            samples += fitter.samples(record)
        elif spec.preprocess is None:
            raise InputError(
                f"{record.name} is not a tensor, and the model has no preprocessing. Define "
                "preprocess(item) in the model file, to return the inputs of one call."
            )
        else:
            samples.append((record.name, functools.partial(_processed, record, spec.preprocess)))
    notes = list(source.notes)
    if not samples:
        raise InputError("The data's arrays have no rows. Give at least one.")
    if fitter.unused:
        notes.append(f"The model has no input for the data's {_listed(list(fitter.unused))}.")
    if fitter.rows_repeated:
        notes.append(f"{fitter.rows_repeated} rows were repeated to fill the data's last batches.")
    names, loaders = zip(*samples, strict=True)
    return Dataset(list(names), list(loaders), source.fingerprint, notes, spec.unroll)


def _processed(record: Raw, preprocess: Callable[[Any], Any]) -> Inputs:
    from numgap.loading.model_spec import as_inputs

    item = media.decode(record.content) if isinstance(record.content, Path) else record.content
    try:
        return as_inputs(preprocess(item))
    except Exception as error:
        cause = error if isinstance(error, InputError) else summarize(error)
        raise InputError(
            f"Preprocessing {record.name} failed: {cause}\n"
            "Check that the data is of the kind that the model takes."
        ) from error


def _listed(keys: list[str]) -> str:
    return ", ".join(f"value at position {key}" if key.isdecimal() else key for key in keys[:8])
