"""Opens a model of any kind together with its data."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from numgap.errors import InputError, require, summarize
from numgap.ir.inputs import Inputs
from numgap.loading.choices import Hooks, Workload, hub_name
from numgap.loading.data import media
from numgap.loading.data.dataset import Dataset
from numgap.loading.data.fitting import Fitter
from numgap.loading.data.folders import SUFFIXES
from numgap.loading.data.records import Arrays, DataKind, DataRecord, Raw
from numgap.loading.data.sources import DataSource, check_exists, open_source
from numgap.loading.model_file import open_model
from numgap.loading.model_spec import ModelSpec, as_inputs, as_samples, spec_of, tracked_inputs


@contextlib.contextmanager
def open_workload(
    model: object,
    inputs: object,
    workload: Workload,
    hooks: Hooks,
    *,
    exports: bool,
    is_whole: bool = False,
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
            loaded = pretrained.spec(
                _records(data or own, calibration),
                workload.steps,
                is_whole=is_whole,
            )
            spec = _with_hooks(_calling(loaded, workload), inputs, hooks)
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
            spec = _with_hooks(_calling(spec, workload), inputs, hooks)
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
        task=None if workload.task == "none" else workload.task or spec.task,
        notes=tuple(dict.fromkeys(notes)),
    )


def _calling(spec: ModelSpec, workload: Workload) -> ModelSpec:
    """Returns the same module, with another of its methods for `forward`."""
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


def _with_hooks(spec: ModelSpec, inputs: object, hooks: Hooks) -> ModelSpec:
    given: dict[str, Any] = vars(hooks) | {
        "example": None if inputs is None else as_inputs(inputs),
        "tracked_inputs": None if inputs is None else tracked_inputs(inputs),
        "samples": None if hooks.samples is None else as_samples(hooks.samples),
        "quantizer": None if hooks.quantizer is None else lambda: hooks.quantizer,
    }
    return replace(spec, **{name: value for name, value in given.items() if value is not None})


def dataset_of(source: DataSource, spec: ModelSpec, *, exports: bool) -> Dataset:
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
