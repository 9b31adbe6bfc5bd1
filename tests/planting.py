"""Traces with planted errors, where the right answer is known exactly."""

import torch
from support import Composed, export

from numgap.analysis.attribute.output_error import OutputError
from numgap.analysis.diagnosis import diagnose
from numgap.ir.graph import Role
from numgap.ir.trace import Call, Kernel, Trace


def planted(program, *inputs, changes=None, misread=None, hidden=(), fused=False, later=()):
    """Diagnose a run in which `changes` alter results, and `misread` only what is seen of them.

    `later` are the inputs of further calls.
    """
    graph, changes, misread = program.graph, changes or {}, misread or {}

    def run(call, op, value, values):
        value = value if op.qdq is None else op.qdq.apply(value)
        return changes[op.name](value, values) if op.name in changes else value

    def seen(values):
        return {
            op.name: misread.get(op.name, lambda tensor: tensor)(values[op.name])
            for op in graph.ops.values()
            if op.role in (Role.INPUT, Role.CALL, Role.QDQ, Role.STATE_WRITE)
            if not op.is_constant and op.name not in hidden
            if isinstance(values[op.name], torch.Tensor)
        }

    samples = [inputs, *later]
    calls = [Call(graph.outputs(values), seen(values)) for values in graph.run(samples, run)]
    trace = Trace(calls, kernels=dict.fromkeys(calls[0].tensors, Kernel("Kernel", fused)))
    reference = [graph.outputs(values) for values in graph.run(samples)]
    error = OutputError(reference, [call.outputs for call in calls])
    return diagnose(program, samples, trace, error, "target")


def float_program(function, *inputs, **layers):
    return export(Composed(function, **layers), *inputs).float_program


def faults(diagnosis):
    return [(finding.site, finding.cause) for finding in diagnosis.findings if finding.fault]
