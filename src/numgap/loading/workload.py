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
from numgap.loading.data.records import Kind, Record
from numgap.loading.data.sources import Source, check_exists, open_source
from numgap.loading.model_file import open_model
from numgap.loading.subject import Subject, subject_of


@contextlib.contextmanager
def open_workload(
    model: object,
    inputs: object,
    workload: Workload,
    amend: Callable[[Subject], Subject],
    *,
    exports: bool,
) -> Iterator[Subject]:
    sets = workload.data, workload.calibration
    for given in sets:
        check_exists(given)
    with contextlib.ExitStack() as stack:

        def opened(takes: Collection[Kind]) -> list[Source | None]:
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
            own = Source(pretrained.own, "built in")
            loaded = pretrained.subject(_records(data or own, calibration), workload.steps)
            subject = amend(_calling(loaded, workload))
            data = data or (own if subject.samples is None else None)
            if subject.preprocess is loaded.preprocess:
                pretrained.check_texts(_records(data, calibration))
        else:
            if workload.steps is not None:
                raise InputError("--steps is for a language model that is given as hf:NAME.")
            if isinstance(model, str | os.PathLike):
                subject = stack.enter_context(open_model(Path(model).expanduser(), inputs))
            else:
                subject = subject_of(model, inputs)
            subject = amend(_calling(subject, workload))
            data, calibration = opened(SUFFIXES if subject.preprocess else ["tensors"])
        yield _with_data(subject, workload, data, calibration, exports)


def _records(*sources: Source | None) -> list[Record]:
    return [record for source in sources if source for record in source.records]


def _with_data(
    subject: Subject,
    workload: Workload,
    data: Source | None,
    calibration: Source | None,
    exports: bool,
) -> Subject:
    sets = [each and dataset_of(each, subject, exports=exports) for each in (data, calibration)]
    notes = [*subject.notes, *(note for each in sets if each for note in each.notes)]
    if data and subject.samples:
        notes.append("The data was used in place of the samples.")
    return replace(
        subject,
        samples=None if data else subject.samples,
        data=sets[0],
        calibration=sets[1],
        task=subject.task if workload.task is None else workload.known_task,
        notes=tuple(dict.fromkeys(notes)),
    )


def _calling(subject: Subject, workload: Workload) -> Subject:
    """The same module, with another of its methods for `forward`."""
    model, method = subject.model, workload.method
    if method in (None, "forward") or not isinstance(model, torch.nn.Module):
        return subject
    assert method is not None
    if not callable(function := getattr(type(model), method, None)):
        # A program's methods are often made of several modules' `forward`.
        if workload.pte or workload.recorded:
            return subject
        raise InputError(f"{type(model).__name__} has no method {method!r}. Name one that it has.")
    twin = copy.copy(model)
    twin.__class__ = type(type(model).__name__, (type(model),), {"forward": function})
    return replace(subject, model=twin)
