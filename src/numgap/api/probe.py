"""`numgap.probe`: writes the folder for a run on a device."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numgap.api.request import Request, quietly
from numgap.errors import TargetError
from numgap.pipeline.data.selection import compare_all, held, with_wrong_samples
from numgap.pipeline.options import DEFAULT_TIMEOUT, Options
from numgap.pipeline.prebuilt_targets import executorch_target
from numgap.results.probe_kit import ProbeKit
from numgap.storage.output_folder import OutputFolder
from numgap.targets.base import Target
from numgap.targets.executorch.device.manifest import COMMAND

if TYPE_CHECKING:
    from numgap.loading.model_spec import ModelSpec


def probe(
    model: Any,
    inputs: Any = None,
    *,
    out: str | os.PathLike[str],
    target: str | None = None,
    modules: str | Sequence[str] = (),
    quantize: str | None = None,
    samples: Iterable[Any] | None = None,
    dynamic_shapes: Any = None,
    quantizer: Any = None,
    lower: Callable[[Any], Any] | None = None,
    data: Any = None,
    calibration: Any = None,
    column: str | None = None,
    preprocess: Callable[[Any], Any] | None = None,
    steps: int | None = None,
    pte: str | os.PathLike[str] | None = None,
    method: str | None = None,
    strict: bool = False,
    cache: bool = True,
    timeout: float = DEFAULT_TIMEOUT,
    verbose: bool = False,
) -> ProbeKit:
    """Write a program that also returns inner tensors, with its inputs, to run on a device.

    `compare(..., recorded=out)` analyses what comes back.

    Args:
        out: The folder to write.
        target: One of ExecuTorch's, such as `"xnnpack"`. A `pte` needs none.
        modules: Probe only these, to save the device's memory. Paths as in `named_modules()`,
            which may have wildcards.

    The other arguments are those of `compare`.

    Raises:
        InputError: The model, an input or an option cannot be used.
        TargetError: The target could not build the model.
    """
    return quietly(run_probe, **locals())


def run_probe(
    out: str | os.PathLike[str], modules: str | Sequence[str], **arguments: Any
) -> ProbeKit:
    request = Request.of(**arguments)
    options, patterns = request.options, [modules] if isinstance(modules, str) else list(modules)
    target, folder = _target_for(request), OutputFolder(Path(out).expanduser(), COMMAND)
    folder.check(["plain.pte", "probed.pte", "run.py"])
    with request.opened(target) as spec, spec.undisturbed():
        from numgap.pipeline.probe_run import ProbeRun

        numbers = _data_samples(spec, target, options)
        with ProbeRun(held(spec, numbers), target, options, patterns).packed() as packed:
            manifest, files = packed
            manifest.data_samples = numbers
            folder.write(manifest.to_json(), files)
    return ProbeKit(**{f.name: getattr(manifest, f.name) for f in dataclasses.fields(ProbeKit)})


def _data_samples(spec: ModelSpec, target: Target, options: Options) -> list[int]:
    try:
        return with_wrong_samples(spec, compare_all(spec, target, options))
    except TargetError as error:
        # The device may have a back end or kernels that this machine lacks.
        if error.stage != "load":
            raise
        return []


def _target_for(request: Request) -> Target:
    target = request.one_target()
    if request.options.workload.pte is None:
        return executorch_target(request.target, "numgap probe")
    assert target.exports
    return target
