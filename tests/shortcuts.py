"""Spares Python and the libraries work that changes no result."""

import copy
import functools
import gc
import typing

import torch
from torch._export import utils


def take():
    # The thresholds of the `numgap` command.
    gc.set_threshold(100_000, 2, 2)
    _list_operators_once_per_walk()
    # Each decomposition evaluates thousands of annotations with it, and only this one has a cache.
    torch._ops.Callable = typing.Callable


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


def keep_onnx_signatures():
    """Each export to ONNX would parse the source of every function in its library again."""
    from onnxscript import TracedOnnxFunction

    parse = TracedOnnxFunction.function_ir.fget
    TracedOnnxFunction.function_ir = property(functools.cache(parse))


def patch_triton_once_per_launch():
    """Triton's interpreter patches the whole language again at each call inside a kernel."""
    from triton.runtime import interpreter

    patch, launch, modules = interpreter._patch_lang, interpreter.InterpretedFunction.run, set()

    def patch_once(function):
        if function.__module__ in modules:
            return None
        modules.add(function.__module__)
        return patch(function)

    def launch_anew(*arguments, **options):
        modules.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.InterpretedFunction.run = patch_once, launch_anew
