"""The comparison's front door."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numgap.pipeline.opening import amending, opened_run
from numgap.pipeline.options import DEFAULT_TIMEOUT, Options
from numgap.pipeline.quiet import quiet
from numgap.results import run_folder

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
    folder = None if out is None else Path(out).expanduser()
    options = Options(target, quantize, strict, cache, timeout, folder, comparator)
    hooks = {"dynamic_shapes": dynamic_shapes, "lower": lower, "metric": metric}
    amend = amending(inputs, quantize, samples=samples, quantizer=quantizer, **hooks)
    with quiet(verbose):
        return run_comparison(model, inputs, options, amend)


def run_comparison(
    model: object,
    inputs: object,
    options: Options,
    amend: Callable[[Subject], Subject] = lambda subject: subject,
) -> Comparison:
    with opened_run(model, inputs, options, amend) as run:
        result = run.compare()
    if options.out is not None:
        run_folder.save(result, options.out)
    return result
