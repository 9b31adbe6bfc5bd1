"""Puts the taps on a model, and takes them off."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import nn
from torch._dynamo import convert_frame
from torch.utils.hooks import RemovableHandle

from numgap.errors import InputError
from numgap.training.layers import hides_projections
from numgap.training.plan import LayerPlan
from numgap.training.products.attention_logits import LogitsForward
from numgap.training.products.hosted import HostedForward
from numgap.training.products.interception import AttentionForward, Forward, SimulatedForward
from numgap.training.taps.eager import EagerTaps
from numgap.training.taps.module_tap import ModuleTap
from numgap.training.vocabulary import ATTENTION_LOGITS

_simulated: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class Installation:
    def __init__(self, plans: Sequence[LayerPlan], eager: EagerTaps) -> None:
        self._simulated = [plan.layer.module for plan in plans if plan.is_simulated]
        if any(module in _simulated for module in self._simulated):
            raise InputError("Another watcher still changes this model's GEMMs. Close it first.")
        self._taps: list[ModuleTap] = []
        self._parts: list[ModuleTap | Forward] = []
        hosted = defaultdict(list)
        for plan in plans:
            if plan.layer.host is not None:
                hosted[plan.layer.host].append(plan)
                continue
            if eager.guard.is_on or plan.inspectors:
                self._taps.append(ModuleTap(plan, eager))
                self._parts.append(self._taps[-1])
            if plan.may_wrap_product:
                hosted[plan.layer.module].append(plan)
            elif plan.is_simulated:
                self._parts.append(SimulatedForward(plan))
        for host, own in hosted.items():
            if not (used := [plan for plan in own if plan.inspectors or plan.is_simulated]):
                continue
            if hides_projections(host):
                taps = [ModuleTap(plan, eager) for plan in own]
                self._taps += taps
                self._parts.append(AttentionForward(host, taps))
            else:
                self._parts.append(HostedForward(host, used))
        self._parts += [LogitsForward(p) for p in plans if ATTENTION_LOGITS in p.inspectors]

    def attach(self) -> None:
        # Dynamo guards on hook ids. With the same ids on every module, blocks that are compiled
        # one by one still share their code.
        first_id = last_id = RemovableHandle.next_id
        for part in self._parts:
            RemovableHandle.next_id = first_id
            part.attach()
            last_id = max(last_id, RemovableHandle.next_id)
        RemovableHandle.next_id = last_id
        _simulated.update(self._simulated)
        _forget_compiled_code()

    def detach(self) -> None:
        for part in [*reversed(self._parts), *self._taps]:
            part.detach()
        _simulated.difference_update(self._simulated)
        _forget_compiled_code()


def _forget_compiled_code() -> None:
    """Resets Dynamo's caches.

    Dynamo does not notice a module's first hook, and would go on running without it.
    """
    if convert_frame.input_codes.seen:
        torch._dynamo.reset_code_caches()
