"""Looks at each update: the gradients that the optimizer gets, its state, and what it changes."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from numgap.numerics.statistics.layout import widest_float
from numgap.numerics.statistics.passes import Pending, start_extremes, start_summary
from numgap.results.training.rows import GRAD, RATE, STATES, UPDATE, Row, role_of
from numgap.training import shards
from numgap.training.inspection import as_scalar, inspect, reading_of
from numgap.training.loop.parameters import (
    SAMPLE_SIZE,
    ModelParameters,
    NamedParameter,
    extremes_of,
    local_values,
    sample_of,
)
from numgap.training.nan.records import sampled_extremes
from numgap.training.plan import LayerPlan, SharedState
from numgap.training.readings import Readings, Scalar, as_floats
from numgap.training.taps.values import has_dummy_gradient, version_of

_GRADIENT_STATS = ["l2_norm", "cur_amax"]
_MOST_RATES = 16
_WEIGHT = "weight"
_BOUNDED = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
_HIGHEST_RATE = 1e3


@dataclass
class Update:
    """One call of an optimizer's `step()`."""

    optimizer: Any
    parameters: list[NamedParameter]
    gradients: dict[NamedParameter, Pending] = field(default_factory=dict)
    sampled: set[NamedParameter] = field(default_factory=set)
    """Those of whose gradient only a few rows were scanned."""
    weights: dict[NamedParameter, Pending] = field(default_factory=dict)
    """Their extremes after it, if it could have spoilt them."""
    samples: dict[NamedParameter, Tensor] = field(default_factory=dict)
    copies: dict[NamedParameter, Tensor] = field(default_factory=dict)
    """The weights before it: samples for the log, and whole ones for the features."""
    clips: list[tuple[set[int], Scalar]] = field(default_factory=list)
    """Each clipping before it: the parameters' ids, and their norm over its limit."""

    def clipping(self) -> dict[int, float]:
        """Returns how many times each parameter's gradient was shrunk, by its id."""
        factors = as_floats(factor for _, factor in self.clips)
        pairs = zip(self.clips, factors, strict=True)
        return {key: factor for (keys, _), factor in pairs if factor > 1 for key in keys}

    def group_of(self, parameter: NamedParameter) -> Mapping[str, Any]:
        groups = self.optimizer.param_groups
        return next(g for g in groups if any(p is parameter.tensor for p in g["params"]))

    def state_of(self, parameter: NamedParameter) -> dict[str, Tensor]:
        # `state` makes an entry for whatever it is asked.
        state = self.optimizer.state.get(parameter.tensor) if self.optimizer else None
        items = state.items() if isinstance(state, Mapping) else ()
        return {str(key): value for key, value in items if isinstance(value, Tensor)}


@dataclass
class StepUpdates:
    updates: list[Update] = field(default_factory=list)
    rates: list[Scalar] = field(default_factory=list)
    readings: Readings = field(default_factory=Readings)
    clips: list[tuple[set[int], Scalar]] = field(default_factory=list)


class UpdateWatch:
    def __init__(
        self, parameters: ModelParameters, plans: Sequence[LayerPlan], run: SharedState
    ) -> None:
        self._parameters, self._run = parameters, run
        self._plans = {plan.layer.name: plan for plan in plans if plan.inspectors}
        self.step = StepUpdates()
        self.is_logged = self.is_scanned = False
        self._running: Update | None = None
        self._seen: set[int] = set()
        self._gradients_were_read = False
        self._vouched: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        """By its parameter's id, each gradient that is known to be finite, with its version."""

    @property
    def is_updating(self) -> bool:
        """Whether an optimizer has its gradients, and may try further weights, as L-BFGS does."""
        return self._running is not None

    def note_backward(self) -> None:
        self._gradients_were_read = False
        self.step.clips = []

    def vouch_for_gradients(self, are_finite: bool) -> None:
        """Ends a backward pass. A gradient that nothing changes after it needs no second scan."""
        tensors = (p.tensor for p in self._parameters.known() if are_finite)
        self._vouched = {
            id(x): (weakref.ref(x.grad), version_of(x.grad))
            for x in tensors
            if x.grad is not None and not x._post_accumulate_grad_hooks
        }

    def note_clipping(self, parameters: Sequence[Tensor], limit: float, norm: Any) -> None:
        # A sharded norm is whole only after a collective, which the clipping has yet to run.
        is_whole = all(place.is_replicate() for place in getattr(norm, "placements", ()))
        if is_whole and limit > 0 and (value := local_values(norm)) is not None:
            self.step.clips.append((set(map(id, parameters)), value.reshape(()).float() / limit))

    def before(self, optimizer: Any) -> Update | None:
        """Returns None for another model's optimizer, and for one that the running one calls."""
        is_inner = self._running is not None and self._running.optimizer is not optimizer
        if is_inner or not (parameters := self._parameters.of_optimizer(optimizer)):
            return None
        update = self._running = Update(optimizer, parameters, clips=self.step.clips)
        # A fused optimizer takes the loss scale off the gradients itself.
        if getattr(optimizer, "grad_scale", None) is None:
            self._read_gradients(update)
        for parameter in parameters if self.is_logged else ():
            values = local_values(parameter.tensor)
            if values is not None and parameter.tensor.grad is not None:
                update.samples[parameter] = sample_of(values)
                if self._plan_for(parameter, UPDATE):
                    update.copies[parameter] = parameter.tensor.detach().clone()
        return update

    def after(self, optimizer: Any) -> Update | None:
        update = self._running
        if update is None or update.optimizer is not optimizer:
            return None
        self._running = None
        if getattr(optimizer, "grad_scale", None) is not None:
            self._read_gradients(update)
        rates = (group["lr"] for group in optimizer.param_groups if group.get("lr") is not None)
        if all(other.optimizer is not optimizer for other in self.step.updates):
            self.step.rates += [as_scalar(RATE, rate) for rate in rates]
            del self.step.rates[_MOST_RATES:]
        self.step.updates.append(update)
        if self.is_scanned and (id(optimizer) not in self._seen or not _is_bounded(optimizer)):
            update.weights = extremes_of({p: p.tensor for p in update.parameters})
        self._seen.add(id(optimizer))
        self._log_changes(update)
        update.samples, update.copies = {}, {}
        return update

    def take(self, had_backward: bool) -> StepUpdates:
        """Ends the step. If no optimizer has run, the gradients are read as they are now."""
        if had_backward and not self.step.updates:
            update = Update(None, self._parameters.current(), clips=self.step.clips)
            self.step.updates.append(update)
            self._read_gradients(update)
            self._gradients_were_read = True
        step, self.step, self._running, self._vouched = self.step, StepUpdates(), None, {}
        return step

    def _plan_for(self, parameter: NamedParameter, role: str) -> LayerPlan | None:
        plan = self._plans.get(parameter.layer)
        return plan if plan and role in plan.due and "bias" not in parameter.name else None

    def _read_gradients(self, update: Update) -> None:
        # A loop that calls the watcher's step() before the optimizer's has logged them already.
        is_logged = self.is_logged and not self._gradients_were_read
        for parameter in update.parameters if is_logged or self.is_scanned else ():
            tensor = parameter.tensor
            gradient: Any = getattr(
                tensor, "main_grad", None if has_dummy_gradient(tensor) else tensor.grad
            )
            if isinstance(gradient, Tensor) and gradient.is_sparse:
                gradient = gradient.coalesce().values()
            if (values := local_values(gradient)) is None:
                continue
            if not is_logged:
                known, version = self._vouched.get(id(tensor), (lambda: None, -1))
                is_vouched = known() is gradient and version == version_of(values) >= 0
                sample = sampled_extremes(values, is_finite=True) if is_vouched else None
                update.gradients[parameter] = sample or start_extremes(values)
                update.sampled.update([parameter] if sample else [])
                continue
            pending = update.gradients[parameter] = start_summary(values, _GRADIENT_STATS)
            name = parameter.label(GRAD)
            if reading := reading_of(
                self.step.readings, self._run, parameter.layer, name, gradient
            ):
                reading.stats = _GRADIENT_STATS
                reading.summaries.append(pending)
            if plan := self._plan_for(parameter, GRAD):
                inspect(plan, name, gradient)

    def _log_changes(self, update: Update) -> None:
        samples = [
            (parameter, name, sample)
            for parameter, before in update.samples.items()
            for name, sample in self._samples_after(update, parameter, before).items()
        ]
        sizes = _rms_of([sample for _, _, sample in samples])
        for (parameter, name, _), size in zip(samples, sizes, strict=True):
            tensor, label = parameter.tensor, parameter.label(name)
            values, share = shards.local_part(tensor)
            reading = reading_of(
                self.step.readings, self._run, parameter.layer, label, tensor, share
            )
            if reading:
                stat = "sampled_rms" if tensor.numel() > SAMPLE_SIZE else "rms"
                reading.scalars.setdefault(stat, ("rms", []))[1].append((size, values.numel()))

    def _samples_after(
        self, update: Update, parameter: NamedParameter, before: Tensor
    ) -> dict[str, Tensor]:
        """Also shows the features the whole state and update."""
        tensor = parameter.tensor
        values = shards.local_part(tensor)[0]
        samples = {_WEIGHT: before, UPDATE: sample_of(values).float() - before}
        for name, state in update.state_of(parameter).items():
            if name in STATES and state.shape == tensor.shape:
                if (part := local_values(state)) is not None:
                    samples[name] = sample_of(part)
                if plan := self._plan_for(parameter, name):
                    inspect(plan, parameter.label(name), state)
        if plan := self._plan_for(parameter, UPDATE):
            change = tensor.detach().float() - update.copies[parameter]
            inspect(plan, parameter.label(UPDATE), change)
        return samples


def update_rows(rows: Sequence[Row]) -> Iterator[Row]:
    """Turns the pooled readings into the log's rows, with each update set against its weight."""
    weights = {
        (row.layer, row.tensor.removeprefix(_WEIGHT), row.rank): row.value
        for row in rows
        if role_of(row.tensor) == _WEIGHT
    }
    for row in rows:
        role = role_of(row.tensor)
        if role not in (_WEIGHT, UPDATE):
            yield row
        elif role == UPDATE:
            key = row.layer, row.tensor.removeprefix(UPDATE)
            if size := weights.get((*key, row.rank), weights.get((*key, None))):
                stat = row.stat.replace("rms", "ratio")
                yield Row(row.step, row.layer, row.tensor, stat, row.value / size, row.rank)
    norms = [row for row in rows if row.stat == "l2_norm"]
    # Gradients that differ between ranks have no one norm.
    if norms and all(row.rank is None for row in norms):
        total = math.sqrt(sum(row.value * row.value for row in norms))
        yield Row(norms[0].step, "", GRAD, "total_norm", total)


def _rms_of(samples: list[Tensor]) -> list[Scalar]:
    """One call for all, since each call costs more than its sample."""
    if not samples:
        return []
    wide = min(
        (widest_float(sample.device) for sample in samples), key=lambda dtype: dtype.itemsize
    )
    norms = torch._foreach_norm(samples, 2, dtype=wide)
    pairs = zip(norms, samples, strict=True)
    return [(norm.item() if norm.is_cpu else norm) / math.sqrt(x.numel()) for norm, x in pairs]


def _is_bounded(optimizer: Any) -> bool:
    """Returns whether gradients of an ordinary size are sure to leave the weights finite."""
    if type(optimizer) not in _BOUNDED:
        return False
    for group in optimizer.param_groups:
        rate = group["lr"]
        is_known = not isinstance(rate, Tensor) or rate.is_cpu
        if (is_known and not abs(rate) < _HIGHEST_RATE) or group.get("eps", 1) < 1e-30:
            return False
        if any(parameter.dtype is torch.float16 for parameter in group["params"]):
            return False
    return True
