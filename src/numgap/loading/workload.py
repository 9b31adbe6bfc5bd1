"""Opens a model of any kind together with its data."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch

from numgap.errors import InputError
from numgap.loading.choices import Workload, hub_name
from numgap.loading.data.dataset import dataset_of
from numgap.loading.data.records import Record
from numgap.loading.data.sources import Source, open_source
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
    with contextlib.ExitStack() as stack:
        data, calibration = (
            None if given is None else stack.enter_context(open_source(given, workload.column))
            for given in (workload.data, workload.calibration)
        )
        own: list[Record] = []
        if name := hub_name(model):
            from numgap.loading.hub.pretrained import load_pretrained

            records = [record for each in (data, calibration) if each for record in each.records]
            subject, own = load_pretrained(name, str(model), records, workload.steps, not data)
        elif workload.steps is not None:
            raise InputError("--steps is for a language model that is given as hf:NAME.")
        elif isinstance(model, str | os.PathLike):
            subject = stack.enter_context(open_model(Path(model).expanduser(), inputs))
        else:
            subject = subject_of(model, inputs)
        subject = amend(_calling(subject, workload))
        if own and data is None and subject.samples is None:
            data = Source(own, "built in")
        yield _with_data(subject, workload, data, calibration, exports)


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
