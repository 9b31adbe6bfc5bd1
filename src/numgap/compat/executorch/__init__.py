"""ExecuTorch's Inspector and delegation helpers, on numgap's own readers.

docs/reference/executorch.md lists where they differ from the stock ones.
"""

from numgap.compat.executorch.comparators import (
    L1Comparator,
    MSEComparator,
    NumericalComparatorBase,
    SNRComparator,
    compare_results,
)
from numgap.compat.executorch.delegation import (
    DelegationBreakdown,
    DelegationInfo,
    format_delegated_graph,
    get_delegation_info,
    print_delegated_graph,
    print_delegation_info,
)
from numgap.compat.executorch.events import Event, EventBlock, PerfData, TimeScale
from numgap.compat.executorch.inspector import Inspector

__all__ = [
    "DelegationBreakdown",
    "DelegationInfo",
    "Event",
    "EventBlock",
    "Inspector",
    "L1Comparator",
    "MSEComparator",
    "NumericalComparatorBase",
    "PerfData",
    "SNRComparator",
    "TimeScale",
    "compare_results",
    "format_delegated_graph",
    "get_delegation_info",
    "print_delegated_graph",
    "print_delegation_info",
]
