"""`numgap.repro`: minifies a fault to a script, and stores that."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from numgap.api.request import Request, TargetChoice, quietly
from numgap.api.storing import on_failure
from numgap.errors import InputError
from numgap.pipeline.options import DEFAULT_TIMEOUT
from numgap.results.reproducer import ISSUE, SCRIPT, VALUES, Reproducer
from numgap.storage.output_folder import OutputFolder

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torch.nn import Module


def repro(
    model: Module | ExportedProgram | str | os.PathLike[str],
    inputs: Any = None,
    *,
    target: TargetChoice,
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
    return quietly(run_repro, **locals())


def run_repro(finding: int | None, **arguments: Any) -> Reproducer:
    request = Request.of(**arguments)
    options = request.options
    target = request.one_target("A reproducer is for one target. Name only that one.")
    if finding is not None and (type(finding) is not int or finding < 1):
        raise InputError(f"There is no finding {finding!r}. Give its number, which starts at 1.")
    folder = options.out and OutputFolder(options.out, "repro")
    if folder:
        folder.check([SCRIPT, ISSUE, VALUES])
    with request.opened(target) as spec:
        from numgap.reproducer.reproduce import reproduce

        with spec.undisturbed(), on_failure(folder.withdraw if folder else None):
            result, files = reproduce(spec, target, options, finding)
    if folder and files:
        result.files = [str(folder.path / name) for name in files]
        folder.write(_shareable(result, files), files)
    elif folder:
        folder.withdraw()
    return result


def _shareable(result: Reproducer, files: Iterable[str]) -> str:
    """Returns the JSON to store.

    The folder is meant to be sent, so its document names no path or module of the user's.
    """
    return replace(result, model="", finding=None, script="", issue="", files=[*files]).to_json()
