"""Opens a model of any kind together with its data."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path

import torch

from numgap.errors import InputError, require
from numgap.loading.choices import Workload, hub_name
from numgap.loading.data.dataset import dataset_of
from numgap.loading.data.folders import SUFFIXES
from numgap.loading.data.records import DataKind, DataRecord
from numgap.loading.data.sources import DataSource, check_exists, open_source
from numgap.loading.model_file import open_model
from numgap.loading.model_spec import ModelSpec, spec_of


@contextlib.contextmanager
def open_workload(
    model: object,
    inputs: object,
    workload: Workload,
    amend: Callable[[ModelSpec], ModelSpec],
    *,
    exports: bool,
) -> Iterator[ModelSpec]:
    sets = workload.data, workload.calibration
    for given in sets:
        check_exists(given)
    with contextlib.ExitStack() as stack:

        def opened(takes: Collection[DataKind]) -> list[DataSource | None]:
            return [
                None
                if given is None
                else stack.enter_context(open_source(given, workload.column, takes))
                for given in sets
            ]

        if name := hub_name(model):
            require("transformers", extra="hf", purpose=f"Loading {model}")
            from numgap.loading.hub.pretrained import Pretrained

            pretrained = Pretrained(name, str(model))
            data, calibration = opened(["tensors", *pretrained.kinds])
            own = DataSource(pretrained.own, "built in")
            loaded = pretrained.spec(_records(data or own, calibration), workload.steps)
            spec = amend(_calling(loaded, workload))
            data = data or (own if spec.samples is None else None)
            if spec.preprocess is loaded.preprocess:
                pretrained.check_texts(_records(data, calibration))
        else:
            if workload.steps is not None:
                raise InputError("--steps is for a language model that is given as hf:NAME.")
            if isinstance(model, str | os.PathLike):
                spec = stack.enter_context(open_model(Path(model).expanduser(), inputs))
            else:
                spec = spec_of(model, inputs)
            spec = amend(_calling(spec, workload))
            data, calibration = opened(SUFFIXES if spec.preprocess else ["tensors"])
        yield _with_data(spec, workload, data, calibration, exports)


def _records(*sources: DataSource | None) -> list[DataRecord]:
    return [record for source in sources if source for record in source.records]


def _with_data(
    spec: ModelSpec,
    workload: Workload,
    data: DataSource | None,
    calibration: DataSource | None,
    exports: bool,
) -> ModelSpec:
    sets = [each and dataset_of(each, spec, exports=exports) for each in (data, calibration)]
    notes = [*spec.notes, *(note for each in sets if each for note in each.notes)]
    if data and spec.samples:
        notes.append("The data was used in place of the samples.")
    return replace(
        spec,
        samples=None if data else spec.samples,
        data=sets[0],
        calibration=sets[1],
        task=spec.task if workload.task is None else workload.known_task,
        notes=tuple(dict.fromkeys(notes)),
    )


def _calling(spec: ModelSpec, workload: Workload) -> ModelSpec:
    """The same module, with another of its methods for `forward`."""
    model, method = spec.model, workload.method
    if method in (None, "forward") or not isinstance(model, torch.nn.Module):
        return spec
    assert method is not None
    if not callable(function := getattr(type(model), method, None)):
        # A program's methods are often made of several modules' `forward`.
        if workload.pte or workload.recorded:
            return spec
        raise InputError(f"{type(model).__name__} has no method {method!r}. Name one that it has.")
    twin = copy.copy(model)
    twin.__class__ = type(type(model).__name__, (type(model),), {"forward": function})
    return replace(spec, model=twin)
