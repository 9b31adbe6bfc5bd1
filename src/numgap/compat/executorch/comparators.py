"""The measures of `calculate_numeric_gap`."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from numgap.compat.executorch.data_frames import data_frame
from numgap.errors import InputError
from numgap.numerics.metrics import ErrorMetrics, measure

if TYPE_CHECKING:
    from numgap.pipeline.recorded.tensor_pairs import TensorPairs

Handles = tuple[int, ...]
Mapping = dict[tuple[Handles, Any], tuple[Handles, Any]]
Names = dict[Handles, list[str]]

_COLUMNS = (
    *("aot_debug_handle", "aot_ops", "aot_intermediate_output"),
    *("runtime_ops", "runtime_debug_handle", "runtime_intermediate_output", "gap"),
)


class NumericalComparatorBase(abc.ABC):
    def __init__(self, inspector: Any = None) -> None:
        self.inspector = inspector

    def preprocessing(self, mapping: Mapping) -> Mapping:
        """May change the pairs before they are compared, such as their layout."""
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
