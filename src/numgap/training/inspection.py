"""Hands a tensor to the features that are due, and keeps what they return."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from numgap.errors import InputError
from numgap.numerics.statistics.passes import Pending, start_summary
from numgap.results.training.rows import role_of
from numgap.storage.full_disk import is_full
from numgap.training import shards
from numgap.training.plan import Bound, LayerPlan, SharedState
from numgap.training.readings import Readings, Scalar, TensorReading
from numgap.training.shards import Share
from numgap.training.vocabulary import OF_OPTIMIZER

_OF_DATA = ("activation", "output", "gradient", "dgrad")


@torch.compiler.disable
def inspect(
    plan: LayerPlan, name: str, tensor: Tensor, share: Share | None = None
) -> Pending | None:
    """Returns the tensor's summary if one was started. `share` comes with a local part."""
    role, run = role_of(name), plan.run
    due = plan.due.get(role)
    if not due or run.is_paused or name in plan.seen_weights:
        return None
    run.shown.add(role)
    if role == "weight":
        plan.seen_weights.add(name)
    local, share = (tensor, share) if share else shards.local_part(tensor)
    values = shards.readable(local)
    if values is None or share == "partial":
        reason = "no plain float tensor" if values is None else "only a partial sum on each rank"
        run.warn(f"The {name} of {plan.layer.name!r} is {reason}, and is not inspected.")
        return None
    if not values.numel():
        return None
    device = values.device.type
    plan.autocast_dtype = (
        torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    )
    run.dtypes.update((values.dtype, plan.autocast_dtype or values.dtype))
    # A copy is still shown to the features, but adds nothing to the pooled values.
    reading = reading_of(run.readings, run, plan.layer.name, name, tensor, share)
    reading = reading or TensorReading("", name)
    reading.is_own |= _is_split(plan, role, values)
    stats = [stat for bound in due for stat in bound.feature._summary_stats()]
    # Peers tell a copy from a shard by its summary.
    needs_fingerprint = run.ranks.tp_size > 1 and not reading.is_own
    pending = start_summary(values, stats) if stats or needs_fingerprint else None
    if pending is not None:
        reading.stats = stats
        reading.summaries.append(pending)
    owners = dict.fromkeys(stats, "LogTensorStats")
    for bound in due:
        if not bound.feature._is_summary_only():
            try:
                _run(plan, bound, values.detach(), reading, owners)
            except InputError as error:
                # In the first step nothing is lost yet, and the error is most likely the config's.
                if run.step == run.first_step and not is_full(error):
                    raise
                plan.inspectors[role] = [b for b in plan.inspectors[role] if b is not bound]
                plan.due[role] = [b for b in plan.due[role] if b is not bound]
                run.warn(f"{bound.use.key} stops there, and the training goes on. {error}")
    return pending


def reading_of(
    readings: Readings,
    run: SharedState,
    layer: str,
    name: str,
    tensor: Any,
    share: Share | None = None,
) -> TensorReading | None:
    """Returns where this rank's part of the tensor is recorded, or None if it is a peer's copy."""
    share = share or shards.local_part(tensor)[1]
    if share == "partial" or (share == "copy" and run.ranks.holds_peers):
        return None
    reading = readings.of(layer, name)
    reading.is_own |= share == "own"
    # Under FSDP the optimizer has shards of what the layer sees whole.
    is_optimizers = readings is not run.readings or role_of(name) in OF_OPTIMIZER
    if is_optimizers and shards.is_distributed(tensor):
        reading.first_peer = int(tensor.device_mesh.mesh.min())
    return reading


def as_scalar(name: str, value: Any) -> Scalar:
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        # A view would keep its tensor alive, and change with it.
        return value.detach().reshape(()).clone()
    if isinstance(value, numbers.Real):
        return float(value)
    got = f"a tensor of {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
    raise InputError(f"Its {name!r} is {got}. Give a number, or a tensor with one element.")


def _run(
    plan: LayerPlan, bound: Bound, tensor: Tensor, reading: TensorReading, owners: dict[str, str]
) -> None:
    with plan.running(bound, tensor):
        results = bound.feature.inspect(tensor, plan.context(reading.tensor))
        if not isinstance(results, Mapping | None):
            raise InputError("It must return None, or its statistics by name: {'name': value}.")
        for name, value in (results or {}).items():
            if (owner := owners.setdefault(name, bound.use.key)) != bound.use.key:
                raise InputError(f"{owner} also logs {name!r} there. Use another name.")
            how = bound.feature._pooling_of(name)
            _, values = reading.scalars.setdefault(str(name), (how, []))
            values.append((as_scalar(name, value), tensor.numel()))


def _is_split(plan: LayerPlan, role: str, tensor: Tensor) -> bool:
    """Returns whether the tensor's size shows it to be a shard.

    Equal shards, such as those of a sum's gradient, would pass for copies.
    """
    module = plan.layer.module
    if not isinstance(module, nn.Linear) or role not in _OF_DATA or not tensor.dim():
        return False
    whole = module.out_features if role in ("output", "gradient") else module.in_features
    return tensor.shape[-1] < whole
