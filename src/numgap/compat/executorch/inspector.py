"""The Inspector."""

from __future__ import annotations

import functools
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import IO, Any

from numgap.api.inspect import analysing
from numgap.compat.executorch.comparators import comparator_for, gap_table
from numgap.compat.executorch.data_frames import data_frame
from numgap.compat.executorch.events import EventBlock, EventSettings, TimeScale
from numgap.devtools.etdump.link import Link
from numgap.devtools.etdump.recording import File, Recording
from numgap.devtools.profile.profile import sole_link
from numgap.errors import InputError, require
from numgap.formats.executorch.etrecord import EDGE, Method
from numgap.formats.executorch.etrecord_graph import RecordNode
from numgap.results.source.inherited_places import is_quantizer_op

_EDGE_GRAPH = "edge_dialect_graph_module"
_NOT_PRINTED = (
    "raw",
    "delegate_debug_identifier",
    "stack_traces",
    "module_hierarchy",
    "debug_data",
)


class Inspector:
    """Takes the stock Inspector's arguments, and two more.

    `method` names the method that ran, where the files do not tell. With `trust`, files that seem
    not to belong together give a warning in place of an error.
    """

    def __init__(
        self,
        etdump_path: File | None = None,
        etdump_data: bytes | None = None,
        etrecord: Any = None,
        source_time_scale: TimeScale = TimeScale.NS,
        target_time_scale: TimeScale = TimeScale.MS,
        debug_buffer_path: File | None = None,
        delegate_metadata_parser: Callable[[list[Any]], Any] | None = None,
        delegate_time_scale_converter: Callable[[str, int], float] | None = None,
        enable_module_hierarchy: bool = False,
        reference_graph_name: str = _EDGE_GRAPH,
        *,
        method: str | None = None,
        trust: bool = False,
    ) -> None:
        source, target = TimeScale(source_time_scale), TimeScale(target_time_scale)
        if (source is TimeScale.CYCLES) != (target is TimeScale.CYCLES):
            raise RuntimeError("Cycles cannot be turned into time. Give both scales as CYCLES.")
        etdump = etdump_data if etdump_path is None else etdump_path
        if etdump is None or (etdump_path is not None and etdump_data is not None):
            raise ValueError("Give either etdump_path or etdump_data.")
        recording = Recording(etdump, etrecord, debug_buffer_path, method=method, trust=trust)
        self._recording, self._record = recording, recording.record
        settings = EventSettings(
            source,
            target,
            recording.buffer,
            delegate_metadata_parser,
            delegate_time_scale_converter,
        )
        self.event_blocks = [EventBlock(block, settings) for block in recording.blocks]
        self._links: dict[EventBlock, Link] = {}
        self._programs: dict[str, Any] = {}
        for own, block in zip(self.event_blocks, recording.blocks, strict=True):
            if link := sole_link(recording.links.get(block, [])):
                self._resolve(own, link, reference_graph_name)
            elif block in recording.links:
                warnings.warn("Several methods fit some runs. Name one with method=.", stacklevel=2)
        for note in recording.notes:
            warnings.warn(note, stacklevel=2)

    def to_dataframe(
        self, include_units: bool = True, include_delegate_debug_data: bool = False
    ) -> Any:
        blocks = self.event_blocks
        return data_frame(
            [r for b in blocks for r in b._rows(include_units, include_delegate_debug_data)]
        )

    def print_data_tabular(
        self,
        file: IO[str] | None = None,
        include_units: bool = True,
        include_delegate_debug_data: bool = False,
    ) -> None:
        from numgap.render.text import print_rows

        rows = self._printed_rows(include_units, include_delegate_debug_data, with_data=False)
        print_rows([_without(row, "start_time") for row in rows], file or sys.stdout)

    def save_data_to_tsv(
        self, file: IO[str], include_units: bool = True, include_delegate_debug_data: bool = False
    ) -> None:
        from numgap.results.stored.profile_files import as_cell

        rows = self._printed_rows(include_units, include_delegate_debug_data, with_data=True)
        data_frame([{k: as_cell(v) for k, v in row.items()} for row in rows]).to_csv(file, sep="\t")

    def find_total_for_module(self, module_name: str) -> float:
        """Returns the mean time that a run spends in modules whose key or path holds
        `module_name`.
        """
        # `layer.1` is not part of `layer.10`.
        pattern = re.compile(re.escape(module_name) + r"(?!\d)" * module_name[-1:].isdecimal())

        def is_inside(node: RecordNode) -> bool:
            stack = node.module_stack.items()
            return any(pattern.search(key) or pattern.search(path) for key, (path, _) in stack)

        times: dict[str, float] = defaultdict(float)
        runs: dict[str, int] = defaultdict(int)
        for block, link in self._links.items():
            times[link.method.name] += _time_inside(block, link, is_inside)
            runs[link.method.name] += block.num_runs
        return float(sum(times[method] / runs[method] for method in times))

    def get_exported_program(self, graph: str | None = None) -> Any:
        """Returns the Edge program, or the record's graph of that name, or None if there is
        none.
        """
        if self._record is None:
            warnings.warn("There is no exported program without an ETRecord.", stacklevel=2)
            return None
        if graph is not None:
            return self._program(graph) if graph in self._record.graph_names else None
        programs = {name: self._program(m.edge_graph) for name, m in self._record.methods.items()}
        return programs if len(programs) > 1 else next(iter(programs.values()))

    def calculate_numeric_gap(
        self,
        distance: Any,
        disable_debug_handle_valdiation: bool = False,
        reference_graph: str | None = None,
    ) -> Any:
        """Returns a row for each logged result, in execution order, with its gap from the graph's
        own.
        """
        comparator = comparator_for(distance, self)
        known = len(self._recording.notes)
        with analysing():
            from numgap.pipeline.recorded.tensor_pairs import pair_tensors

            pairs = pair_tensors(self._analysis, reference_graph)
        for note in self._recording.notes[known:]:
            warnings.warn(note, stacklevel=2)
        return gap_table(comparator, pairs)

    @functools.cached_property
    def _analysis(self) -> Any:
        from numgap.pipeline.recorded.analysis import RecordedAnalysis

        return RecordedAnalysis(self._recording, None)

    def _resolve(self, block: EventBlock, link: Link, graph_name: str) -> None:
        assert self._record is not None
        entry = link.method.edge_graph if graph_name in (_EDGE_GRAPH, EDGE) else graph_name
        if entry not in self._record.graph_names:
            names = ", ".join([_EDGE_GRAPH, *self._record.graph_names])
            raise InputError(f"The record has no graph {graph_name!r}. Choose from: {names}.")
        nodes = defaultdict(list)
        for node in self._record.graph(entry).nodes:
            nodes[node.handle].append(node)
        for event in block.events:
            event._resolve(link, nodes)
        block._load_reference = lambda: self._reference_output(
            link.method, block.bundled_input_index
        )
        self._links[block] = link

    def _reference_output(self, method: Method, index: int) -> Any:
        assert self._record is not None
        cases = (self._record.tensors("reference_outputs") or {}).get(method.name, [])
        # A run that names no bundled input can only be held against a sole case.
        return (
            cases[index] if 0 <= index < len(cases) or (index == -1 and len(cases) == 1) else None
        )

    def _program(self, entry: str) -> Any:
        require("executorch", extra="executorch", purpose="get_exported_program()")
        from numgap.targets.executorch.etrecord.programs import load_program

        assert self._record is not None
        if entry not in self._programs:
            self._programs[entry] = load_program(self._record, entry, flat=False)
        return self._programs[entry]

    def _printed_rows(
        self, units: bool, metadata: bool, *, with_data: bool
    ) -> list[dict[str, Any]]:
        rows = []
        for block in self.event_blocks:
            own = zip(block.events, block._rows(units, metadata, with_data=False), strict=True)
            for event, row in own:
                if event.name != "OPERATOR_CALL":
                    row["start_time"] = event.start_time if with_data else None
                    rows.append(_without(row, *_NOT_PRINTED))
        return rows


def _without(row: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in row.items() if name not in names}


def _time_inside(block: EventBlock, link: Link, is_inside: Callable[[RecordNode], bool]) -> float:
    """Returns the time over all runs.

    A delegate call that leaves the module counts by its kernels.
    """
    totals = {
        column: event.perf_data.avg * block.num_runs
        for event in block.events
        if event.perf_data
        for column in event._timed
    }
    columns: list[int] = []
    for step in link.block.instructions.values():
        inside = [is_inside(node) for node in link.nodes(step) if not is_quantizer_op(node.op)]
        tied = {name: link.inner_nodes(step, name) for name in step.inner}
        if inside and all(inside):
            columns += step.kernel or step.call
        elif any(tied.values()):
            own = (name for name, nodes in tied.items() if any(map(is_inside, nodes)))
            columns += [column for name in own for column in step.inner[name]]
        elif any(inside):
            warnings.warn(
                f"Instruction {step.number} also runs other modules, and is counted whole.",
                stacklevel=3,
            )
            columns += step.kernel or step.call
    return sum(totals[column] for column in columns)
