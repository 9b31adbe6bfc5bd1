"""Steps and calls that compute nothing, so that one side may have them without the other."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from numgap.targets.executorch.prebuilt.calls import LoweredCall
from numgap.targets.executorch.prebuilt.steps import RESHAPES, XNNPACK, PteStep

_LEAVE_NO_STEP = {
    *("", "alias", "clone", "contiguous", "copy", "detach", "dropout", "expand", "lift_fresh"),
    *("lift_fresh_copy", "reshape", "squeeze", "sym_size", "unsqueeze", "view", "_unsafe_view"),
    *("to", "type_as", "feature_dropout", "_assert_tensor_metadata", "flatten", "_to_copy"),
}


def without_plumbing(steps: Sequence[PteStep]) -> list[PteStep]:
    kept = [step for step in steps if not _is_plumbing(step)]
    # Attention is lowered with two permutations at its end, of which one undoes the other.
    for step in [step for step in kept if order_of(step)]:
        earlier = step.inputs[0].step
        while earlier and earlier.name in RESHAPES and earlier.inputs:
            earlier = earlier.inputs[0].step
        if earlier and earlier in kept and step in kept and _undoes(step, earlier):
            kept = [other for other in kept if other not in (step, earlier)]
    return kept


def leaves_no_step(call: LoweredCall) -> bool:
    if call.name == "permute":
        return not reordering(call.result.shape, call.arguments["dims"])
    if call.name == "slice":
        return bool(call.result.shape == call.operands[0].tensor.shape)
    is_cast = call.name == "_to_copy" and call.result.dtype != call.operands[0].tensor.dtype
    return call.name in _LEAVE_NO_STEP and not is_cast


def order_of(step: PteStep) -> list[int] | None:
    if step.name not in ("permute_copy", "StaticTranspose"):
        return None
    order = step.arguments["perm"] if step.runtime == XNNPACK else step.arguments[1]
    return [dim % len(order) for dim in order]


def reordering(result_shape: Sequence[int], order: Sequence[int]) -> list[int]:
    """A permutation of the dimensions longer than 1. Empty if the elements stay in order."""
    long = [dim % len(order) for dim, size in zip(order, result_shape, strict=True) if size != 1]
    return [] if long == sorted(long) else [sorted(long).index(dim) for dim in long]


def _is_plumbing(step: PteStep) -> bool:
    if not step.only_moves or not step.inputs or not step.outputs:
        return step.name in RESHAPES or step.name.startswith("choose_qparams")
    source, result = step.inputs[0], step.outputs[0]
    if step.name in RESHAPES or step.is_inserted or not source.varies:
        return True
    if (order := order_of(step)) is not None:
        return not reordering(result.shape, order)
    return not step.name.startswith("_to_") or source.dtype == result.dtype


def _undoes(step: PteStep, earlier: PteStep) -> bool:
    size = step.outputs[0].size
    if order_of(earlier) is None or earlier.outputs[0].size != size:
        return False
    return _permuted(_permuted(torch.arange(size), earlier), step).equal(torch.arange(size))


def _permuted(flat: Tensor, step: PteStep) -> Tensor:
    order, shape = order_of(step) or [], step.outputs[0].shape
    return (
        flat.view([shape[order.index(dim)] for dim in range(len(order))]).permute(order).flatten()
    )
