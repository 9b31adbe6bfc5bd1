"""What `--backward` adds to an eager run: the pass itself, and the checks of its trace."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from numgap.errors import InputError
from numgap.frontend.backward.functions import function_name, is_users_function
from numgap.frontend.backward.step import GradientPass
from numgap.frontend.backward.tracer import JointTracer
from numgap.frontend.backward.vanishing import cancelling_sizes
from numgap.frontend.eager.control_flow import ControlFlowPath
from numgap.frontend.eager.subclass_calls import subclass_weights
from numgap.ir.inputs import flat_inputs
from numgap.loading.model_spec import ModelSpec
from numgap.matching.by_value.gradients import ReferenceGradients
from numgap.targets.base import TracedModel

_NO_GRADIENT = (
    "Every gradient of the model is zero, so the backward pass was not checked. Look for "
    "no_grad() or detach() on the way to the output or the loss."
)


def backward_pass(spec: ModelSpec, *, checks_functions: bool) -> GradientPass:
    """An input counts if it asks for a gradient, or if the model has nothing else to train."""
    assert isinstance(spec.model, torch.nn.Module)
    if subclass_weights(spec.model):
        raise InputError(
            "With --backward, the model must have plain float weights. Give a quantized or a "
            "parallel one as --against, and the plain one as MODEL."
        )
    parameters = [path for path, weight in spec.model.named_parameters() if weight.requires_grad]
    leaves = enumerate(flat_inputs(spec.example))
    floats = [at for at, leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    inputs = [at for at in floats if at in spec.tracked_inputs] or ([] if parameters else floats)
    if not (parameters or inputs):
        raise InputError(
            "The model has no parameter that requires a gradient, and no float input. Call "
            "model.requires_grad_(), or leave out --backward."
        )
    return GradientPass(parameters, inputs, spec.loss_function(), checks_functions=checks_functions)


def shift_vanishing(
    backward: GradientPass, flows: Sequence[ControlFlowPath], replayed: list[list[Tensor]]
) -> None:
    """Sets the offsets of the pass, and adds them to the paths and outputs made so far."""
    sizes, count = list(map(cancelling_sizes, flows)), len(backward.names)
    names = (name for name in sizes[0] if all(name in own for own in sizes))
    backward.offsets = {name: max(own[name] for own in sizes) for name in names}
    for op in (op for flow in flows for op in flow.graph.gradients):
        op.function = backward.shift(op.attribute)
    for outputs in (*replayed, *(call.outputs for flow in flows for call in flow.calls)):
        outputs[-count:] = backward.shifted(outputs[-count:])


def reference_gradients(traced: TracedModel, flow: ControlFlowPath) -> ReferenceGradients | None:
    first, backward = flow.calls[0], traced.backward
    if backward is None or not isinstance(first.tracer, JointTracer):
        return None
    leaves = {path: weight.detach() for path, weight in traced.model.named_parameters()}
    leaves |= {f"input {at}": first.inputs[at] for at in backward.inputs}
    values = [call.outputs[call.nesting.num_leaves :] for call in flow.calls]
    return ReferenceGradients(first.tracer.gradient_ops, leaves, values)


def function_notes(flow: ControlFlowPath) -> Iterator[str]:
    """Both sides of a cast or a compilation run the same backward of a custom Function."""
    tracer = flow.calls[0].tracer
    kinds = tracer.inside.values() if isinstance(tracer, JointTracer) else ()
    if names := [function_name(kind) for kind in dict.fromkeys(kinds) if is_users_function(kind)]:
        yield (
            f"The reference runs the backward of {', '.join(names)} as it is written. The target "
            "eager checks that against the forward."
        )


def unchecked_gradients(backward: GradientPass, flow: ControlFlowPath) -> Iterator[str]:
    count = len(backward.names)
    pairs = (p for c in flow.calls for p in zip(backward.names, c.outputs[-count:], strict=True))
    if not any(gradient.any() for name, gradient in pairs if not backward.shift(name).offset):
        yield _NO_GRADIENT
