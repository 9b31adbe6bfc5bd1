"""Spares Python and the libraries work that changes no result."""

import copy
import gc

import torch
from torch._export import utils


def take():
    # The thresholds of the `numgap` command.
    gc.set_threshold(100_000, 2, 2)
    _list_operators_once_per_walk()


def _list_operators_once_per_walk():
    """Each decomposition walks the namespaces of `torch.ops`, and lists all operators at each."""
    list_all = utils._materialize_cpp_cia_ops
    collect = utils._collect_all_valid_cia_ops_for_namespace

    def collect_namespace(namespace):
        first = next(name for name in torch.ops if name != "aten")
        if namespace.name in ("aten", first):
            list_all()
        return collect(namespace)

    utils._materialize_cpp_cia_ops = lambda: None
    utils._collect_all_valid_cia_ops_for_namespace = collect_namespace


def keep_quantizer_patterns():
    """XNNPACK's quantizer traces the same twelve patterns of batch norms for each model."""
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer_utils as annotators

    trace, traced = annotators._get_aten_graph_module_for_pattern, {}

    def kept(pattern, inputs, *rest):
        closure = [cell.cell_contents for cell in pattern.fn.__closure__ or ()]
        key = (pattern.fn.__code__, *closure, *(x.shape for x in inputs), *rest)
        if key not in traced:
            traced[key] = trace(pattern, inputs, *rest)
        # The matcher changes the graph that it is given.
        return copy.deepcopy(traced[key])

    annotators._get_aten_graph_module_for_pattern = kept
