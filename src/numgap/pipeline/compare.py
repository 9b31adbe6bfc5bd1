"""The comparison's front door."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numgap.errors import InputError
from numgap.pipeline.options import DEFAULT_TIMEOUT, Options
from numgap.results import run_folder
from numgap.targets.registry import find_target

if TYPE_CHECKING:
    from torch import Tensor
    from torch.export import ExportedProgram
    from torch.nn import Module

    from numgap.loading.subject import Subject
    from numgap.results.comparison import Comparison


def compare(
    model: Module | ExportedProgram | str | os.PathLike[str],
    inputs: Any = None,
    *,
    target: str,
    quantize: str | None = None,
    samples: Iterable[Any] | None = None,
    dynamic_shapes: Any = None,
    quantizer: Any = None,
    lower: Callable[[ExportedProgram], Any] | None = None,
    metric: Callable[[Any, Any], Any] | None = None,
    comparator: Callable[[Tensor, Tensor], Any] | None = None,
    strict: bool = False,
    out: str | os.PathLike[str] | None = None,
    cache: bool = True,
    timeout: float = DEFAULT_TIMEOUT,
    verbose: bool = False,
) -> Comparison:
    """Run `model` on `target`, and find where and why its numbers part from eager PyTorch's.

    Args:
        model: A module, an exported program, or the path of a model file or a `.pt2` file.
            Arguments given here take the place of a model file's functions.
        inputs: The example inputs: a tuple, a dict of keyword arguments or one tensor.
        target: `"portable"` or `"xnnpack"`.
        quantize: `"int8"`, `"int8-dynamic"`, or `"none"` to pass over a model file's quantizer.
        samples: Inputs to feed in order to one loaded program. They also calibrate the quantizer.
        dynamic_shapes: What `torch.export.export` takes.
        quantizer: A PT2E quantizer.
        lower: Takes the exported program and lowers it for ExecuTorch.
        metric: Scores the model's outputs, as `metric(reference, output)`.
        comparator: Scores each site's tensors, as `comparator(reference, target)`.
        strict: Export with `strict=True`.
        out: A folder to store the result in, for `numgap.load`.
        cache: Reuse and keep builds.
        timeout: Seconds that the runtime may take to load the program or to run one sample.
        verbose: Let other libraries' warnings and logs through.

    Raises:
        InputError: The model, an input or an option cannot be used.
        TargetError: The target could not build or run the model.
    """
    if quantize is not None and quantizer is not None:
        raise InputError("Both `quantize` and `quantizer` are given. Leave one out.")
    folder = None if out is None else Path(out).expanduser()
    options = Options(target, quantize, strict, cache, timeout, folder, comparator)

    def amend(subject: Subject) -> Subject:
        from numgap.loading.subject import as_inputs, as_samples

        given = {
            "example": None if inputs is None else as_inputs(inputs),
            "samples": None if samples is None else as_samples(samples),
            "dynamic_shapes": dynamic_shapes,
            "quantizer": None if quantizer is None else lambda: quantizer,
            "lower": lower,
            "metric": metric,
        }
        return dataclasses.replace(subject, **{k: v for k, v in given.items() if v is not None})

    with contextlib.nullcontext() if verbose else _quiet():
        return run_comparison(model, inputs, options, amend)


def run_comparison(
    model: object,
    inputs: object,
    options: Options,
    amend: Callable[[Subject], Subject] = lambda subject: subject,
) -> Comparison:
    # Mistakes in the options are caught before torch is imported, which takes seconds.
    target = find_target(options.target)
    if options.quantize not in (None, "none", *target.schemes):
        raise InputError(
            f"The target {target.name} has no quantization named {options.quantize!r}. "
            f"Choose from: {', '.join([*target.schemes, 'none'])}."
        )
    if not 0 < options.timeout < 1e9:
        raise InputError(f"The timeout is {options.timeout}. Give a positive number of seconds.")
    if options.out is not None:
        run_folder.check_writable(options.out)
    options.announce("Loading the model")
    with target, contextlib.ExitStack() as stack:
        import torch

        from numgap.graph.export import buffers_restored
        from numgap.loading.model_file import open_model
        from numgap.loading.subject import subject_of
        from numgap.pipeline.stages import StagedRun

        # Shares need gradients, whatever mode the caller is in.
        stack.enter_context(torch.inference_mode(False))
        if isinstance(model, str | os.PathLike):
            subject = stack.enter_context(open_model(Path(model).expanduser(), inputs))
        else:
            subject = subject_of(model, inputs)
        subject = amend(subject)
        # Quantizers draw random numbers, which must not shift the caller's.
        with torch.random.fork_rng(devices=[]), buffers_restored(subject.model):
            result = StagedRun(subject, target, options).compare()
    if options.out is not None:
        run_folder.save(result, options.out)
    return result


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
