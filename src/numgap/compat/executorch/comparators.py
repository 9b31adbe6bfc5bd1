"""The measures of `calculate_numeric_gap` and of `compare_results`."""

from __future__ import annotations

import abc
import io
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numgap.compat.executorch.data_frames import data_frame
from numgap.compat.executorch.events import UnreadTensor
from numgap.errors import InputError, require
from numgap.numerics.metrics import ErrorMetrics, measure
from numgap.storage.atomic_file import is_replaceable, write_whole

if TYPE_CHECKING:
    from numgap.pipeline.recorded.tensor_pairs import TensorPairs

Handles = tuple[int, ...]
Mapping = dict[tuple[Handles, Any], tuple[Handles, Any]]
Names = dict[Handles, list[str]]

_COLUMNS = (
    *("aot_debug_handle", "aot_ops", "aot_intermediate_output"),
    *("runtime_ops", "runtime_debug_handle", "runtime_intermediate_output", "gap"),
)
_METRICS = {"snr": "snr_db", "mse": "mse", "cosine_similarity": "cosine"}
_PLOT_MARK = b"numgap"


class NumericalComparatorBase(abc.ABC):
    def __init__(self, inspector: Any = None) -> None:
        self.inspector = inspector

    def preprocessing(self, mapping: Mapping) -> Mapping:
        """A subclass may change the pairs here before they are compared, such as their layout."""
        return mapping

    @abc.abstractmethod
    def element_compare(self, a: Any, b: Any) -> float:
        """`a` is the graph's value, and `b` the runtime's."""

    def compare(
        self,
        mapping: Mapping,
        aot_debug_handle_to_op_names: Names,
        runtime_debug_handle_to_op_names: Names,
    ) -> Any:
        processed = self.preprocessing(mapping)
        if not isinstance(processed, dict):
            raise TypeError(
                f"preprocessing() returned a {type(processed).__name__}. Return a dict."
            )
        rows = []
        for (aot_handles, a), (runtime_handles, b) in processed.items():
            if a is None or b is None:
                continue
            pairs = zip(a, b, strict=True) if isinstance(a, Sequence) else [(a, b)]
            gap = [self.element_compare(*pair) for pair in pairs]
            aot_ops = _names_within(aot_handles, aot_debug_handle_to_op_names)
            runtime_ops = _names_within(runtime_handles, runtime_debug_handle_to_op_names)
            rows.append((aot_handles, aot_ops, a, runtime_ops, runtime_handles, b, gap))
        return data_frame([dict(zip(_COLUMNS, row, strict=True)) for row in rows], columns=_COLUMNS)


class L1Comparator(NumericalComparatorBase):
    def element_compare(self, a: Any, b: Any) -> float:
        return error_between(a, b).l1


class MSEComparator(NumericalComparatorBase):
    def element_compare(self, a: Any, b: Any) -> float:
        return error_between(a, b).mse


class SNRComparator(NumericalComparatorBase):
    def element_compare(self, a: Any, b: Any) -> float:
        return error_between(a, b).snr_db


_BUILT_IN: dict[str, Any] = {"L1": L1Comparator, "MSE": MSEComparator, "SNR": SNRComparator}


def error_between(a: Any, b: Any) -> ErrorMetrics:
    import torch

    first, second = (torch.as_tensor(value).detach().cpu() for value in (a, b))
    pair = [torch.view_as_real(t) if t.is_complex() else t.double() for t in (first, second)]
    return measure([(pair[0], pair[1])])


def comparator_for(distance: Any, inspector: Any) -> Any:
    if _is_stock(type(distance)):
        distance = type(distance).__name__.removesuffix("Comparator")
    if isinstance(distance, str):
        if distance.strip().upper() not in _BUILT_IN:
            raise ValueError(f"There is no distance {distance!r}. Choose from: L1, MSE, SNR.")
        return _BUILT_IN[distance.strip().upper()](inspector)
    if not callable(getattr(distance, "element_compare", None)) or isinstance(distance, type):
        raise InputError(
            f"The distance is of type {type(distance).__name__}. Give L1, MSE, SNR or an instance "
            "of a NumericalComparatorBase."
        )
    if getattr(distance, "inspector", None) is None:
        distance.inspector = inspector
    return distance


def gap_table(comparator: Any, pairs: TensorPairs) -> Any:
    mapping = {(p.handles, p.reference): (p.handles, p.recorded) for p in pairs.pairs}
    compare = getattr(type(comparator), "compare", None)
    # The stock method leaves out every operator with several results.
    compare = NumericalComparatorBase.compare if compare is None or _is_stock(compare) else compare
    table = compare(comparator, mapping, pairs.reference_names, pairs.runtime_names)
    if "aot_ops" in table:
        table["stacktraces"] = [
            {n: pairs.stack_traces.get(n) for n in ops} for ops in table["aot_ops"]
        ]
    table.attrs["run"] = pairs.run
    return table


def _is_stock(thing: Any) -> bool:
    return getattr(thing, "__module__", "").split(".")[:2] == ["executorch", "devtools"]


def _names_within(handles: Handles, names: Names) -> list[str]:
    wanted = set(handles)
    return [name for own, listed in names.items() if wanted.issuperset(own) for name in listed]


def compare_results(
    reference_output: Sequence[Any],
    run_output: Sequence[Any],
    metrics: Sequence[str] | None = None,
    plot: bool = False,
) -> dict[str, list[float | None]]:
    """Returns each metric's value for each output, to two decimals, or None where that is no
    tensor.
    """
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
