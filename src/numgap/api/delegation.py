"""The front door for the delegation report."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numgap.api.quiet import quiet
from numgap.devtools.delegation.coverage import RankBy, report
from numgap.devtools.etdump.opening import File
from numgap.errors import InputError
from numgap.formats.files import map_file
from numgap.loading.choices import hub_name
from numgap.pipeline.delegation import lowered_programs
from numgap.pipeline.delegation.timing import Timer
from numgap.pipeline.opening import amending, opened_run
from numgap.pipeline.options import DEFAULT_TIMEOUT, Options
from numgap.results.delegation import Delegation
from numgap.results.source.inherited_places import place_nodes

if TYPE_CHECKING:
    from numgap.loading.model_spec import ModelSpec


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
    options = Options(quantize, strict, cache, timeout)
    hooks = {"dynamic_shapes": dynamic_shapes, "quantizer": quantizer, "lower": lower}
    amend = amending(inputs, quantize, **hooks)
    with quiet(verbose):
        return run_delegation(
            model,
            inputs,
            target,
            options,
            Timer(etdump, time_scale, method),
            rank,
            amend,
            any(h is not None for h in hooks.values()),
        )


def run_delegation(
    model: Any,
    inputs: Any,
    target: str | None,
    options: Options,
    timer: Timer,
    rank: RankBy,
    amend: Callable[[ModelSpec], ModelSpec] = lambda spec: spec,
    has_hooks: bool = False,
) -> Delegation:
    if rank not in ("time", "splits"):
        raise InputError(f"Cannot rank by {rank!r}. Choose from: time, splits.")
    is_pretrained = hub_name(model) is not None
    if isinstance(model, str | os.PathLike) and not is_pretrained:
        model = Path(model).expanduser()
        map_file(model, "a model file, a .pt2 or .pte file, or an ETRecord").close()
    if type(model).__name__ == "BundledProgram":
        model = model.executorch_program
    if not is_pretrained and lowered_programs.is_finished(model):
        if options.quantize or options.strict or has_hooks:
            raise InputError(
                "The program is already lowered, so it cannot be exported, quantized or lowered. "
                "Leave those options out, or give the model."
            )
        name, lowered = lowered_programs.read(model, inputs, target, options, timer)
    elif not target:
        raise InputError(
            "The model has to be lowered for a target. Name one, such as --target xnnpack."
        )
    else:
        with opened_run(model, inputs, target, options, amend) as run:
            name, lowered = run.model_name, run.lower(timer)
    place_nodes(lowered.nodes)
    return report(lowered, name, target or None, rank)
