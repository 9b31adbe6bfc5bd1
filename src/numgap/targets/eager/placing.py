"""Copies of the model and its inputs on the chosen device, and plain runs of them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from numgap.errors import InputError, NumgapError, TargetError, summarize
from numgap.frontend.eager.control_flow import leave_parameters
from numgap.frontend.eager.module_tensors import slots_of
from numgap.frontend.export.exporter import copy_model, place_of
from numgap.frontend.export.graph_builder import input_slot
from numgap.ir.containers import opened
from numgap.ir.graph import Op, Role, as_output
from numgap.ir.inputs import Inputs, flat_inputs
from numgap.ir.store import keep
from numgap.ir.trace import TF32, Call
from numgap.targets.base import Job, TracedModel


def chosen_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or "cpu")
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"There is no device named {name!r}. Choose cpu, cuda or cuda:N.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"PyTorch finds no GPU {device} on this computer. Leave out --device.")
    return device


def with_changes(job: Job) -> TracedModel:
    """The job's model, or a copy of it with the recipe applied."""
    traced = job.traced
    if not job.changes:
        return traced
    from numgap.passes.keep_fp32.module_changes import ModuleChanges

    model = ModuleChanges(job.changes, traced.samples)(traced.model)
    return dataclasses.replace(traced, model=model)


def placed_copy(traced: TracedModel, device: torch.device) -> torch.nn.Module:
    can_share = leave_parameters(traced.model, traced.flows)
    return copy_model(traced.model, share_parameters=can_share).to(device)


def operands_on(device: torch.device, op: Op) -> str | None:
    """On a GPU, convolutions take TF32 by default, and matrix products if they are told to."""
    if device.type != "cuda":
        return None
    backends: Any = torch.backends
    backend = backends.cudnn.conv if "conv" in op.operator.op else backends.cuda.matmul
    return TF32 if backend.fp32_precision == "tf32" else None


def device_notes(device: torch.device) -> list[str]:
    untested = f"It ran on {device}. numgap's own tests have not run on a GPU."
    return [] if device.type == "cpu" else [untested]


@contextlib.contextmanager
def failures_placed(activity: str, advice: str) -> Iterator[None]:
    try:
        yield
    except NumgapError:
        raise
    except Exception as error:
        message = f"The model fails {activity}{place_of(error)}: {summarize(error)}\n{advice}"
        raise TargetError(message, "run") from error


def plain_calls(
    model: torch.nn.Module,
    samples: Sequence[Inputs],
    traced: TracedModel,
    forward: Callable[..., Any] | None = None,
) -> Iterator[Call]:
    """Each call's outputs, with what can be seen from outside: inputs and state."""
    taken = {number: flow for flow in traced.flows for number in flow.numbers}
    for number, sample in enumerate(samples):
        graph, given = taken[number].graph, sample.copy()
        inputs = flat_inputs(given)
        has_state = bool(graph.with_role(Role.STATE_WRITE))
        seen: dict[str, Any] = {
            op.name: inputs[op.value] for op in graph.with_role(Role.INPUT)[: len(inputs)]
        }
        slots = slots_of(model) if has_state else {}
        seen |= {op.name: slots.get(op.attribute) for op in graph.with_role(Role.STATE_READ)}
        tensors = _copies(seen)
        if traced.backward is not None:
            result, gradients = traced.backward.run(model, given, number, forward)
        else:
            with torch.no_grad():
                result = (model if forward is None else forward)(*given.args, **given.kwargs)
            gradients = []
        slots = slots_of(model) if has_state else {}
        slots |= {input_slot(position): value for position, value in enumerate(inputs)}
        for op in graph.with_role(Role.STATE_WRITE):
            # Later readers of the new content read this, whatever it should have been.
            made = op.inputs if graph.ops[op.inputs[0]].role is Role.CALL else ()
            tensors |= _copies(dict.fromkeys([op.name, *made], slots.get(op.attribute)))
        leaves = pytree.tree_leaves(opened(result))
        outputs = [as_output(leaf).detach().to("cpu", copy=True) for leaf in leaves]
        outputs += [keep(gradient.detach().cpu()) for gradient in gradients]
        if len(outputs) != graph.output_count:
            raise TargetError(
                f"On sample {number} the model returns {len(outputs)} values, and "
                f"{graph.output_count} in float32. Make it return the same in both.",
                "run",
                number,
            )
        yield Call(outputs, tensors)


def _copies(values: dict[str, Any]) -> dict[str, Tensor]:
    tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
    real = {name: t.detach() for name, t in tensors.items() if not t.is_complex()}
    return {name: keep(t.cpu(), copy=t.is_cpu) for name, t in real.items()}
