"""Traces with planted errors, where the right answer is known exactly."""

import torch
from support import Composed, export

from numgap.analysis.diagnosis import diagnose
from numgap.analysis.output_error import OutputError
from numgap.graph.reference import Role
from numgap.results.trace import Call, Kernel, Trace


def planted(program, *inputs, changes=None, misread=None, hidden=(), fused=False):
    """Diagnose a run in which `changes` alter results, and `misread` only what is seen of them."""
    graph, changes, misread = program.graph, changes or {}, misread or {}

    def run(call, op, value, values):
        value = value if op.rounding is None else op.rounding.apply(value)
        return changes[op.name](value, values) if op.name in changes else value

    [values], [reference] = graph.run([inputs], run), graph.run([inputs])
    tensors = {
        op.name: misread.get(op.name, lambda tensor: tensor)(values[op.name])
        for op in graph.ops.values()
        if op.role in (Role.INPUT, Role.CALL, Role.ROUND, Role.STATE_WRITE) and not op.is_constant
        if op.name not in hidden and isinstance(values[op.name], torch.Tensor)
    }
    kernels = dict.fromkeys(tensors, Kernel("Kernel", fused))
    trace = Trace([Call(graph.outputs(values), tensors)], kernels=kernels)
    error = OutputError([graph.outputs(reference)], [graph.outputs(values)])
    return diagnose(program, [inputs], trace, error, "target")


def float_program(function, *inputs, **layers):
    return export(Composed(function, **layers), *inputs).float_program


def faults(diagnosis):
    return [(finding.site, finding.cause) for finding in diagnosis.findings if finding.fault]
