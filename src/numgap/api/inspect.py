"""`numgap.inspect`: reads an ETDump."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from numgap.api.request import quiet
from numgap.devtools.etdump.clock import Clock, Converter
from numgap.devtools.etdump.recording import File, Recording
from numgap.devtools.profile.difference import add_changes
from numgap.devtools.profile.profile import profile_of
from numgap.errors import InputError
from numgap.results.profile import Profile


def inspect(
    etdump: File | bytes,
    etrecord: Any = None,
    buffer: File | None = None,
    *,
    baseline: File | bytes | None = None,
    baseline_etrecord: Any = None,
    method: str | None = None,
    depth: int | None = None,
    time_scale: str = "ns",
    delegate_time_scale: str | Converter | None = None,
    metadata_parser: Callable[[list[bytes]], Any] | None = None,
    samples: Iterable[Any] | None = None,
    trust: bool = False,
    verbose: bool = False,
) -> Profile:
    """Read an ExecuTorch dump: where its runs spent their time, and where their numbers went wrong.

    Args:
        etdump: The dump's path, or its bytes.
        etrecord: The path of the program's ETRecord, or that object. It gives modules and lines.
        buffer: The path of the debug buffer. With a record, the logged tensors are analysed.
        baseline: An earlier dump to hold the times against.
        baseline_etrecord: Its record, if that is another one.
        method: The method that ran, where the files do not tell.
        depth: Count modules at this depth of their path.
        time_scale: The dump's unit: `"ns"`, `"us"`, `"ms"`, `"s"` or `"cycles"`.
        delegate_time_scale: The unit of events inside delegates, or a function from an event's
            identifier and ticks to the profile's unit.
        metadata_parser: Takes the metadata of each call of one delegate event, as a list of bytes.
        samples: The inputs of each run, in order, where neither file holds them.
        trust: Go on although the files seem not to belong together.
        verbose: Let other libraries' warnings and logs through.

    Raises:
        InputError: A file is damaged, or the files do not belong together.
    """
    clock = Clock(time_scale, delegate_time_scale)
    if depth is not None and depth < 1:
        raise InputError(f"The depth is {depth}. Give 1 or more.")
    if buffer is not None and etrecord is None:
        raise InputError("A debug buffer can only be analysed with a record. Give the ETRecord.")
    if samples is not None and buffer is None:
        raise InputError("The samples are for the tensors of a debug buffer. Give the buffer.")
    if baseline_etrecord is not None and baseline is None:
        raise InputError("There is a record of a baseline, but no baseline. Give its dump.")
    recording = Recording(etdump, etrecord, buffer, method=method, trust=trust)
    profile = profile_of(recording, clock, depth, metadata_parser)
    if baseline is not None:
        record = recording.record if baseline_etrecord is None else baseline_etrecord
        try:
            earlier = Recording(baseline, record, method=method, trust=trust)
        except InputError as error:
            raise InputError(
                f"{error} If the baseline is of another build, give its record with "
                "--baseline-etrecord."
            ) from error
        add_changes(profile, profile_of(earlier, clock, depth, metadata_parser))
    if buffer is not None:
        with analysing(verbose):
            from torch.utils import _pytree as pytree

            from numgap.api.report_runs import keep_sources
            from numgap.loading.model_spec import as_samples
            from numgap.pipeline.recorded.comparison import compare_recording

            given = (
                None if samples is None else [pytree.tree_leaves(s) for s in as_samples(samples)]
            )
            profile.comparison = compare_recording(recording, given)
            keep_sources(profile.comparison)
    return profile


@contextlib.contextmanager
def analysing(verbose: bool = False) -> Iterator[None]:
    with quiet(verbose):
        import torch

        # Shares need gradients, and tracing must not shift the caller's random numbers.
        with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
            yield
