"""The front door for a run on a device: writes the folder that goes there."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numgap.api.quiet import quiet
from numgap.errors import InputError, TargetError
from numgap.loading.choices import Workload
from numgap.pipeline.data.selection import compare_all, held, with_wrong_samples
from numgap.pipeline.opening import amending, opened_spec, undisturbed
from numgap.pipeline.options import DEFAULT_TIMEOUT, Options
from numgap.pipeline.prebuilt_targets import executorch_target, standing_in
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
        target: `"xnnpack"`, `"openvino"` or `"portable"`. A `pte` needs none.
        modules: Probe only these, to save the device's memory. Paths as in `named_modules()`,
            which may have wildcards.

    The other arguments are those of `compare`.

    Raises:
        InputError: The model, an input or an option cannot be used.
        TargetError: The target could not build the model.
    """
    built = None if pte is None else Path(pte)
    workload = Workload(data, calibration, column, steps=steps, method=method, pte=built)
    options = Options(quantize, strict, cache, timeout, workload=workload)
    hooks = {"dynamic_shapes": dynamic_shapes, "lower": lower, "preprocess": preprocess}
    amend = amending(inputs, quantize, samples=samples, quantizer=quantizer, **hooks)
    patterns = [modules] if isinstance(modules, str) else list(modules)
    with quiet(verbose):
        return run_probe(model, inputs, target, Path(out).expanduser(), patterns, options, amend)


def run_probe(
    model: object,
    inputs: object,
    name: str | None,
    out: Path,
    modules: Sequence[str],
    options: Options,
    amend: Callable[[ModelSpec], ModelSpec] = lambda spec: spec,
) -> ProbeKit:
    target, folder = _target_for(name, options.workload), OutputFolder(out, COMMAND)
    folder.check(["plain.pte", "probed.pte", "run.py"])
    with opened_spec(model, inputs, [target], options, amend) as spec, undisturbed(spec):
        from numgap.pipeline.probe_run import ProbeRun

        numbers = _data_samples(spec, target, options)
        with ProbeRun(held(spec, numbers), target, options, modules).packed() as packed:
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


def _target_for(name: str | None, workload: Workload) -> Target:
    if workload.pte is not None:
        return standing_in(name, pte=workload.pte, recorded=None, method=workload.method)
    if not name:
        raise InputError("No target is named. Give one, such as --target xnnpack.")
    return executorch_target(name, "numgap probe")
