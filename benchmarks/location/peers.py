"""ExecuTorch's Inspector and `intermediate_output_tap`, each with a build of its own.

Both give the accumulated SNR of some tensors. They are read as a skilled user would: a row counts
by how far its SNR falls below that of the worst tensor that feeds it.
"""

import copy
import dataclasses
import math
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import executorch.kernels.quantized  # noqa: F401
import torch
from artefact import module_of
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.devtools import Inspector, parse_etrecord
from executorch.devtools import intermediate_output_tap as taps
from executorch.devtools.inspector import _inspector
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from torch.utils import _pytree as pytree
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from numgap.passes.quantization.pt2e import without_idle_patterns
from numgap.targets.registry import find_target

_BEST_DB = 140.0


class Row(NamedTuple):
    drop_db: float
    modules: set[str]
    node: str


def lower(exported, target, **options):
    partitioners = [XnnpackPartitioner()] if target == "xnnpack" else []
    return to_edge_transform_and_lower(exported, partitioner=partitioners, **options)


def run(data, samples):
    program = Runtime.get().load_program(data)
    method = program.load_method("forward")
    return [[output.clone() for output in method.execute(sample)] for sample in samples]


def export(model, samples, scheme):
    exported = torch.export.export(copy.deepcopy(model), samples[0])
    if scheme == "none":
        return exported
    module = exported.module()
    quantizer = without_idle_patterns(find_target("xnnpack").quantizer(scheme), module)
    prepared = prepare_pt2e(module, quantizer)
    for sample in samples:
        prepared(*sample)
    return torch.export.export(convert_pt2e(prepared), samples[0])


def _ranked(graph, snr_db):
    """`snr_db` has the nodes that were seen. A row spans all nodes back to those before it."""
    feeding, spans, rows = {}, {}, []
    for node in graph.nodes:
        inputs = node.all_input_nodes
        feeding[node] = min((feeding[n] for n in inputs), default=_BEST_DB)
        spans[node] = set().union(*(spans[n] for n in inputs))
        if node.op == "call_function" and "quantize" not in str(node.target):
            spans[node] |= {module_of(node)}
        if node.name in snr_db:
            own = -_BEST_DB if math.isnan(snr_db[node.name]) else min(snr_db[node.name], _BEST_DB)
            rows += [Row(feeding[node] - own, spans[node], node.name)] if spans[node] else []
            feeding[node], spans[node] = own if spans[node] else feeding[node], set()
    return sorted(rows, key=lambda row: -row.drop_db)


class StockInspector:
    """It compares one call at a time, so it runs once for each sample, in order."""

    name = "Inspector"

    def __init__(self, exported, samples, target):
        self._folder, self._samples = tempfile.TemporaryDirectory(), samples
        self._graph = exported.graph
        self.program = lower(exported, target, generate_etrecord=True).to_executorch()
        record = self.program.get_etrecord()
        record.update_representative_inputs(samples[0])
        record.save(Path(self._folder.name, "record"))

    def rows(self, data):
        """Each row counts with the sample on which it falls furthest."""
        worst = {}
        for snr_db in self._gaps(data):
            for row in _ranked(self._graph, snr_db):
                worst[row.node] = max(row, worst.get(row.node, row), key=lambda r: r.drop_db)
        return sorted(worst.values(), key=lambda row: -row.drop_db)

    def _gaps(self, data):
        path, dump, buffer = (str(Path(self._folder.name, n)) for n in ("record", "dump", "bin"))
        program = Runtime.get().load_program(data, enable_etdump=True, debug_buffer_size=2**27)
        method, record = program.load_method("forward"), parse_etrecord(path)
        for sample in self._samples:
            method.execute(sample)
        program.write_etdump_result_to_file(dump, buffer)
        whole = _inspector.gen_etdump_object(etdump_path=dump)
        calls = [block for block in whole.run_data if block.name == "Execute"]
        for sample, call in zip(self._samples, calls, strict=True):
            record.update_representative_inputs(sample)
            # It refuses a dump whose calls have different inputs, so it is shown one at a time.
            own = dataclasses.replace(whole, run_data=[call])
            with patch.object(_inspector, "gen_etdump_object", return_value=own):
                inspector = Inspector(etdump_path=dump, etrecord=record, debug_buffer_path=buffer)
            gaps = inspector.calculate_numeric_gap("SNR")
            pairs = zip(gaps["aot_ops"], gaps["gap"], strict=True)
            yield {ops[-1]: min(gap) for ops, gap in pairs if len(gap)}


class Tap:
    """Whole tensors of every operator, over all calls. Integer kernels are tapped at their ends."""

    name = "intermediate_output_tap"

    def __init__(self, exported, samples, target):
        self._samples = samples
        tapped, self._specs = taps.tap_intermediate_outputs_(
            exported, (_is_worth_tapping, taps.FULL_TENSOR)
        )
        self._graph, module = tapped.graph, copy.deepcopy(tapped).module()
        self._expected = [copy.deepcopy(pytree.tree_leaves(module(*s))) for s in samples]
        edge = lower(tapped, target)
        taps.strip_taps_(edge)
        self.program = edge.to_executorch()

    def rows(self, data):
        calls, nodes = run(data, self._samples), {node.name: node for node in self._graph.nodes}
        snr_db = {}
        for index, spec in enumerate(self._specs, start=-len(self._specs)):
            node = nodes[spec.node_name]
            zero_point = node.args[2] if _is_rounding(node) else 0
            right, seen = (
                torch.cat([outputs[index].flatten() for outputs in side]).double() - zero_point
                for side in (self._expected, calls)
            )
            error = (right - seen).square().sum()
            snr_db[node.name] = 10 * (right.square().sum() / error).log10().item() if error else 999
        return _ranked(self._graph, snr_db)


def _is_rounding(node):
    return "quantized_decomposed.quantize_per_tensor.default" in str(node.target)


def _is_worth_tapping(node):
    if not isinstance(node.meta.get("val"), torch.Tensor):
        return False
    if "quantized_decomposed" in str(node.target):
        return _is_rounding(node)
    if any("choose_qparams" in str(source.target) for source in node.all_input_nodes):
        return False
    # A tap between an operator and its rounding would break the integer kernel.
    users = [n for user in node.users for n in ([user, *user.users] if _clamps(user) else [user])]
    is_inside = any("dequantize" in str(source.target) for source in node.all_input_nodes)
    return not (any(map(_is_rounding, users)) and (is_inside or _clamps(node)))


def _clamps(node):
    return any(name in str(node.target) for name in ("aten.relu", "aten.hardtanh"))
