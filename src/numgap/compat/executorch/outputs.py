"""`compare_results`: a run's outputs against the reference's."""

from __future__ import annotations

import io
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numgap.compat.executorch.comparators import error_between
from numgap.compat.executorch.events import UnreadTensor
from numgap.errors import InputError, require
from numgap.storage.atomic_file import is_replaceable, write_whole

_METRICS = {"snr": "snr_db", "mse": "mse", "cosine_similarity": "cosine"}
_PLOT_MARK = b"numgap"


def compare_results(
    reference_output: Sequence[Any],
    run_output: Sequence[Any],
    metrics: Sequence[str] | None = None,
    plot: bool = False,
) -> dict[str, list[float | None]]:
    """For each metric, a value for each output, to two decimals. None where it is no tensor."""
    import torch

    if reference_output is None or any(isinstance(item, UnreadTensor) for item in run_output):
        raise InputError(
            "There is nothing to compare. The record must hold reference outputs, and the "
            "Inspector needs debug_buffer_path."
        )
    wanted = [metrics] if isinstance(metrics, str) else _METRICS if metrics is None else metrics
    if unknown := [name for name in wanted if name not in _METRICS]:
        raise ValueError(f"There is no metric {unknown[0]!r}. Choose from: {', '.join(_METRICS)}.")
    references = (
        [reference_output] if isinstance(reference_output, torch.Tensor) else reference_output
    )
    if len(references) != len(run_output):
        raise ValueError(
            f"There are {len(references)} reference outputs and {len(run_output)} of the run."
        )
    errors = []
    for index, (a, b) in enumerate(zip(references, run_output, strict=True)):
        are_tensors = isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)
        if are_tensors and a.shape != b.shape:
            raise ValueError(f"Output {index} has the shapes {list(a.shape)} and {list(b.shape)}.")
        errors.append(error_between(a, b) if are_tensors else None)
    results = {}
    for name in (name for name in _METRICS if name in wanted):
        results[name] = [round(getattr(e, _METRICS[name]), 2) if e else None for e in errors]
        (_plot if plot else _print)(name, results[name])
    return results


def _print(name: str, values: list[Any]) -> None:
    cells = ("N/A" if value is None else f"{value:.5f}" for value in values)
    print(name, "-" * 20, *(f"{i:<5}{cell:>8}" for i, cell in enumerate(cells)), "\n", sep="\n")


def _plot(name: str, values: list[Any]) -> None:
    require("matplotlib", extra="plot", purpose="plot=True")
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8, 6))
    # What has no height is still written out.
    heights = [value if value is not None and math.isfinite(value) else 0 for value in values]
    bars = axes.bar([str(index) for index in range(len(values))], heights, width=0.5)
    axes.bar_label(bars, [str(value) for value in values])
    axes.set(xlabel="output", ylabel=name)
    image = io.BytesIO()
    figure.savefig(image, format="png", metadata={"Software": _PLOT_MARK.decode()})
    paths = (Path(f"{name}_output_plot{f'_{n}' if n > 1 else ''}.png") for n in itertools.count(1))
    write_whole(
        next(p for p in paths if is_replaceable(p, _PLOT_MARK)), _PLOT_MARK, [image.getvalue()]
    )
    pyplot.show()
    pyplot.close(figure)
