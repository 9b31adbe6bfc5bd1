"""`numgap.delegation`: reports which nodes of a lowered program its delegates take."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numgap.api.request import Request, quietly
from numgap.api.storing import on_failure, store_command
from numgap.devtools.delegation.coverage import RankBy, report
from numgap.devtools.etdump.recording import File
from numgap.errors import InputError
from numgap.formats.files import map_file
from numgap.loading.choices import hub_name
from numgap.pipeline.data.selection import held
from numgap.pipeline.delegation import lowered_programs
from numgap.pipeline.delegation.timing import Timer
from numgap.pipeline.options import DEFAULT_TIMEOUT
from numgap.results.delegation import Delegation, Lowered
from numgap.results.source.inherited_places import place_nodes
from numgap.storage.output_folder import OutputFolder
from numgap.targets.base import Target


def delegation(
    model: Any,
    inputs: Any = None,
    *,
    target: str | None = None,
    quantize: str | None = None,
    dynamic_shapes: Any = None,
    quantizer: Any = None,
    lower: Callable[[Any], Any] | None = None,
    strict: bool = False,
    etdump: File | None = None,
    time_scale: str = "ns",
    method: str | None = None,
    rank: RankBy = "time",
    cache: bool = True,
    timeout: float = DEFAULT_TIMEOUT,
    verbose: bool = False,
) -> Delegation:
    """Say which nodes a delegate takes, why it leaves the others, and what they cost.

    Args:
        model: Anything that `compare` takes, which is then lowered. Or a finished program: what
            `to_edge_transform_and_lower` or `to_executorch` returns, a `.pte` or an ETRecord.
        inputs: The example inputs. With them, a finished program is run and timed too.
        target: `"xnnpack"` or `"portable"`. A finished program needs none.
        etdump: Take the times from this dump, such as a device's, in place of running here.
        time_scale: The dump's unit: `"ns"`, `"us"`, `"ms"` or `"s"`.
        method: The method that the dump is of, where several fit.
        rank: Order the lines by `"time"`, or by the partitions that they split: `"splits"`.

    The other arguments are those of `compare`.

    Raises:
        InputError: The model, a file or an option cannot be used.
        TargetError: The target could not build the model.
    """
    return quietly(run_delegation, **locals())


def run_delegation(
    etdump: File | None, time_scale: str, method: str | None, rank: RankBy, **arguments: Any
) -> Delegation:
    request = Request.of(**arguments)
    options = request.options
    folder = options.out and OutputFolder(options.out, "delegation", has_report=True)
    if folder:
        folder.check()
    timer = Timer(etdump, time_scale, method)
    if rank not in ("time", "splits"):
        raise InputError(f"Cannot rank by {rank!r}. Choose from: time, splits.")
    # A mistyped name leaves the earlier run alone.
    with on_failure(folder.withdraw if folder and Path(request.model).exists() else None):
        name, lowered = _lowered(request, timer)
        place_nodes(lowered.nodes)
        result = report(lowered, name, request.target or None, rank)
    if folder:
        store_command(result, folder, {}, source=options.source)
    return result


def _lowered(request: Request, timer: Timer) -> tuple[str, Lowered]:
    """Returns the model's name and its nodes, from a finished program or by lowering it."""
    model, options = request.model, request.options
    is_pretrained = hub_name(model) is not None
    if isinstance(model, str | os.PathLike) and not is_pretrained:
        model = Path(model).expanduser()
        map_file(model, "a model file, a .pt2 or .pte file, or an ETRecord").close()
    if type(model).__name__ == "BundledProgram":
        model = model.executorch_program
    if not is_pretrained and lowered_programs.is_finished(model):
        has_hooks = any(hook is not None for hook in vars(request.hooks).values())
        if options.quantize or options.strict or has_hooks:
            raise InputError(
                "The program is already lowered, so it cannot be exported, quantized or lowered. "
                "Leave those options out, or give the model."
            )
        return lowered_programs.read(model, request.inputs, request.target, options, timer)
    if not request.target:
        raise InputError(
            "The model has to be lowered for a target. Name one, such as --target xnnpack."
        )
    if not isinstance(target := request.one_target(), Target):
        raise InputError(f"The target {target.name} delegates nothing. Choose another.")
    with request.opened(target) as spec, spec.undisturbed():
        from numgap.pipeline.exported_run import ExportedRun

        return spec.name, ExportedRun(held(spec), target, options).lower(timer)
