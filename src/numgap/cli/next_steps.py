"""The commands that take a comparison further."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from numgap.pipeline.options import Options

if TYPE_CHECKING:
    from numgap.results.comparison import Comparison


def next_commands(
    result: Comparison, model: Path, options: Options, min_snr: float | None
) -> Iterator[str]:
    from numgap.targets.registry import find_target

    has_accepted_loss = min_snr is not None or options.recipe or options.baseline
    if not result.findings or (has_accepted_loss and result.passes(min_snr)):
        return
    recipe, settings = options.recipe, options.settings
    scheme = options.quantize or (recipe and recipe.quantize)
    # A name that starts with a dash would be read as an option.
    words = ["./" * str(model).startswith("-") + str(model), "--target", result.target]
    words += ["--quantize", scheme] if scheme and scheme != "custom" else []
    # With several targets, a setting may have been for another.
    takes = find_target(result.target).takes
    if "autocast" in takes and (settings.autocast or (recipe and recipe.autocast)):
        words.append("--autocast")
    for name, value in (("device", settings.device), ("compute_units", settings.compute_units)):
        words += [f"--{name.replace('_', '-')}", value] if value and name in takes else []
    words += ["--strict"] * options.strict
    bar = [] if min_snr is None else ["--min-snr", f"{min_snr:g}"]
    yield shlex.join(["numgap", "fix", *words, *bar, "--out", "fixed"])
    # A reproducer is of the model as it is written.
    if result.verdict == "fault" and recipe is None:
        yield shlex.join(["numgap", "repro", *words, "--out", "repro"])
