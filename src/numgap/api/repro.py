"""The reproducer's front door."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numgap.api.quiet import quiet
from numgap.api.storing import on_failure
from numgap.errors import InputError
from numgap.loading.choices import Workload
from numgap.pipeline.opening import amending, opened_spec, undisturbed
from numgap.pipeline.options import DEFAULT_TIMEOUT, Options
from numgap.results.reproducer import ISSUE, SCRIPT, VALUES, Reproducer
from numgap.storage.output_folder import OutputFolder
from numgap.targets.base import AnyTarget, Settings
from numgap.targets.registry import find_target

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torch.nn import Module

    from numgap.loading.model_spec import ModelSpec


def repro(
    model: Module | ExportedProgram | str | os.PathLike[str],
    inputs: Any = None,
    *,
    target: str | AnyTarget | type[AnyTarget],
    out: str | os.PathLike[str] | None = None,
    finding: int | None = None,
    quantize: str | None = None,
    samples: Iterable[Any] | None = None,
    dynamic_shapes: Any = None,
    quantizer: Any = None,
    lower: Callable[[ExportedProgram], Any] | None = None,
    metric: Callable[[Any, Any], Any] | None = None,
    strict: bool = False,
    cache: bool = True,
    timeout: float = DEFAULT_TIMEOUT,
    verbose: bool = False,
    autocast: bool = False,
    device: str | None = None,
    compute_units: str | None = None,
    data: Any = None,
    calibration: Any = None,
    column: str | None = None,
    preprocess: Callable[[Any], Any] | None = None,
    steps: int | None = None,
    method: str | None = None,
) -> Reproducer:
    """Shrink a fault of `model` on `target` to a script that needs neither numgap nor the model.

    The result's `status` says whether there is one. Other arguments are as for `numgap.compare`.

    Args:
        out: A folder for `repro.py`, `issue.md` and any values that had to be kept.
        finding: Which fault, by the number that `compare` shows, from 1. By default the first.
        metric: Accepted so that one set of arguments serves both. No fault depends on it.

    Raises:
        InputError: The model, an input or an option cannot be used.
        TargetError: The target could not build or run the model.
    """
    folder = None if out is None else Path(out).expanduser()
    settings = Settings(autocast, device, compute_units)
    workload = Workload(data, calibration, column, steps=steps, method=method)
    options = Options(
        quantize, strict, cache, timeout, folder, settings=settings, workload=workload
    )
    hooks = {"dynamic_shapes": dynamic_shapes, "lower": lower, "metric": metric}
    hooks["preprocess"] = preprocess
    amend = amending(inputs, quantize, samples=samples, quantizer=quantizer, **hooks)
    with quiet(verbose):
        return run_repro(model, inputs, target, options, finding, amend)


def run_repro(
    model: object,
    inputs: object,
    choice: str | AnyTarget | type[AnyTarget],
    options: Options,
    finding: int | None,
    amend: Callable[[ModelSpec], ModelSpec] = lambda spec: spec,
) -> Reproducer:
    if isinstance(choice, list | tuple) or (isinstance(choice, str) and "," in choice):
        raise InputError("A reproducer is for one target. Name only that one.")
    if finding is not None and (type(finding) is not int or finding < 1):
        raise InputError(f"There is no finding {finding!r}. Give its number, which starts at 1.")
    target = find_target(choice)
    folder = options.out and OutputFolder(options.out, "repro")
    if folder:
        folder.check([SCRIPT, ISSUE, VALUES])
    with opened_spec(model, inputs, [target], options, amend) as spec:
        from numgap.reproducer.reproduce import reproduce

        with undisturbed(spec), on_failure(folder.withdraw if folder else None):
            result, files = reproduce(spec, target, options, finding)
    if folder and files:
        result.files = [str(folder.path / name) for name in files]
        folder.write(_shareable(result, files), files)
    elif folder:
        folder.withdraw()
    return result


def _shareable(result: Reproducer, files: Iterable[str]) -> str:
    """The folder is meant to be sent, so its document names no path or module of the user's."""
    return replace(result, model="", finding=None, script="", issue="", files=[*files]).to_json()
