"""The commands that take a comparison further."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from numgap.pipeline.options import Options
from numgap.targets.base import Target

if TYPE_CHECKING:
    from numgap.results.comparison import Comparison

_OF_THE_DATA = ("data", "calibration", "column", "steps", "method")


def next_commands(
    result: Comparison, model: object, target: Target, options: Options
) -> Iterator[str]:
    """Yields the next commands: for the shell if the model is a file, and else in Python."""
    min_snr = options.min_snr
    has_accepted_loss = min_snr is not None or options.recipe or options.baseline
    if not result.findings or (has_accepted_loss and result.passes(min_snr)):
        return
    recipe, settings = options.recipe, options.settings
    scheme = options.quantize or (recipe and recipe.quantize)
    # Under int4, `fix` changes no layer's precision.
    if scheme == "int4" and not any(finding.is_urgent for finding in result.findings):
        return
    chosen = {
        "quantize": scheme != "custom" and scheme,
        "autocast": settings.autocast or bool(recipe and recipe.autocast),
        "device": settings.device,
        "compute_units": settings.compute_units,
        "strict": options.strict,
    }
    # With several targets, a setting may have been for another.
    taken = ("quantize", "strict", *target.takes)
    shared: dict[str, object] = {"target": result.target} | {
        k: v for k, v in chosen.items() if v and k in taken
    }
    given = {key: getattr(options.workload, key) for key in _OF_THE_DATA}
    shared |= {
        key: value if isinstance(value, int) else str(value)
        for key, value in given.items()
        if isinstance(value, str | int | os.PathLike)
    }
    bar = {} if min_snr is None else {"min_snr": f"{min_snr:g}"}
    yield _command("fix", model, shared | bar | {"out": "fixed"})
    # A reproducer is of the model as it is written.
    if result.verdict == "fault" and recipe is None:
        yield _command("repro", model, shared | {"out": "repro"})


def _command(name: str, model: object, arguments: Mapping[str, object]) -> str:
    if not isinstance(model, str | os.PathLike):
        listed = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
        return f"numgap.{name}(model, inputs, {listed})  # and your other arguments"
    # A name that starts with a dash would be read as an option.
    words = ["numgap", name, "./" * str(model).startswith("-") + str(model)]
    for key, value in arguments.items():
        words += [f"--{key.replace('_', '-')}", *([] if value is True else [str(value)])]
    return shlex.join(words)
