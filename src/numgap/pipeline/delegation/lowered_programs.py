"""Reads programs that are already lowered: in memory, as a `.pte` or as an ETRecord."""

from __future__ import annotations

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numgap.devtools.etdump.recording import open_record
from numgap.errors import InputError, TargetError, require, summarize
from numgap.formats.executorch.xnnpack_blob import XNNPACK_BACKEND
from numgap.formats.files import ETRECORD, PTE, kind_of, map_file
from numgap.pipeline.delegation.record_nodes import list_record_nodes
from numgap.pipeline.delegation.timing import Timer
from numgap.pipeline.options import Options
from numgap.results.delegation import Lowered
from numgap.storage.full_disk import explaining_full_disk
from numgap.storage.scratch import scratch_folder
from numgap.targets.executorch.delegation import pte_nodes
from numgap.targets.executorch.delegation.leftovers import (
    ACCEPTED,
    ASKED_AFTERWARDS,
    without_partitioner,
)
from numgap.targets.registry import find_target

_WriteFile = Callable[[Path], object]
"""Writes the program into a folder as `model.pte`."""


def is_finished(model: Any) -> bool:
    if isinstance(model, Path):
        return model.suffix.lower() not in (".py", ".pt2")
    if isinstance(model, bytes | bytearray | memoryview) or hasattr(model, "edge_dialect_program"):
        return True
    if type(model).__module__.startswith("executorch.exir."):
        return True
    nodes = getattr(getattr(model, "graph", None), "nodes", ())
    targets = (getattr(node, "target", None) for node in nodes)
    return any(
        "executorch" in f"{type(t).__module__} {getattr(t, '__module__', '')} {t}" for t in targets
    )


def read(
    model: Any, inputs: Any, target: str | None, options: Options, timer: Timer
) -> tuple[str, Lowered]:
    for_xnnpack = bool(target) and find_target(target or "").name == "xnnpack"
    name = str(model) if isinstance(model, Path) else type(model).__name__
    write: _WriteFile | None = None
    if isinstance(model, bytes | bytearray | memoryview) or _is_pte(model):
        data = map_file(model, PTE, copy=True) if isinstance(model, Path) else bytes(model)
        require("executorch", extra="executorch", purpose="Reading a .pte file")
        lowered = pte_nodes.list_pte_nodes(name, data, for_xnnpack=for_xnnpack)
        write = lambda folder: (folder / "model.pte").write_bytes(data)  # noqa: E731
    elif isinstance(model, Path) or hasattr(model, "edge_dialect_program"):
        return name, list_record_nodes(open_record(model), timer, for_xnnpack=for_xnnpack)
    else:
        lowered = _read_graphs(model, for_xnnpack)
        can_run = "forward" in getattr(model, "methods", ())
        write = (lambda folder: _emit(model, folder)) if can_run else None
    with explaining_full_disk(), scratch_folder() as folder:

        def run() -> Path:
            assert write is not None
            write(folder)
            return _run(folder, inputs, options.timeout)

        timer.time(lowered, None if inputs is None or write is None else run)
    return name, lowered


def _is_pte(model: Any) -> bool:
    if not isinstance(model, Path):
        return False
    with map_file(model, PTE) as data:
        kind, is_zip = kind_of(data), data[:2] == b"PK"
    if kind == PTE or model.suffix.lower() == ".pte":
        return kind != ETRECORD
    if not is_zip:
        raise InputError(
            f"{model} is {kind or 'of an unknown kind'}. Give a Python file that defines build(), "
            "a .pt2 or .pte file, or an ETRecord."
        )
    return False


def _read_graphs(model: Any, for_xnnpack: bool) -> Lowered:
    from numgap.frontend.export.inlined_graph import OpenedGraph, lowered_module, programs_of
    from numgap.targets.executorch.delegation.graph_nodes import list_nodes
    from numgap.targets.executorch.delegation.partition_watch import ask_afterwards

    if hasattr(model, "original_module"):
        raise InputError("That is one delegate's module. Give the program that calls it.")
    programs, lowered = programs_of(model), Lowered()
    graphs = (OpenedGraph(program.graph) for program in programs.values())
    backends = {lowered_module(call).backend_id for graph in graphs for call in graph.calls}
    can_ask = for_xnnpack or XNNPACK_BACKEND in backends
    for method, program in programs.items():
        ask = ask_afterwards(program) if can_ask else lambda _: None
        otherwise = ACCEPTED if can_ask else without_partitioner(bool(backends))
        list_nodes(lowered, method, program, ask, otherwise)
    lowered.notes += [ASKED_AFTERWARDS] if can_ask else []
    return lowered


def _emit(manager: Any, folder: Path) -> None:
    from numgap.targets.executorch.lowering import lower_into

    # Emitting changes the graphs of an Edge program.
    own = copy.deepcopy(manager) if hasattr(manager, "to_executorch") else manager
    try:
        lower_into(folder / "model.pte", manager, lambda _: own)
    except InputError as error:
        raise TargetError(summarize(error), "build") from error


def _run(folder: Path, inputs: Any, timeout: float) -> Path:
    from torch.utils import _pytree as pytree

    from numgap.loading.model_spec import as_inputs
    from numgap.targets.executorch.target import PortableTarget

    with PortableTarget() as target:
        return target.profile(folder, pytree.tree_leaves(as_inputs(inputs)), timeout)
