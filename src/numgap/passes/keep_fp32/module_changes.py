"""Applies a recipe to the module itself, for the targets that export nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from numgap.frontend.eager.module_calls import followed, wrap_forward, wrappable_modules
from numgap.frontend.export.exporter import copy_model
from numgap.ir.inputs import Inputs
from numgap.passes.base import Contract, Pass
from numgap.passes.keep_fp32.region import Scope, in_scope
from numgap.passes.keep_fp32.region_survey import RegionSurvey
from numgap.passes.keep_fp32.unrounded_values import OriginalWeight
from numgap.results.recipe import ON_MODULE, Change, misfit, require_addresses


@dataclass
class ModuleChanges(Pass[torch.nn.Module]):
    """Returns a copy of the float model whose changes survive copying, casting and compiling.

    Its parameters share their memory with the model's, unless a call writes to one.
    """

    contract = Contract.EXACT
    changes: Sequence[Change]
    samples: list[Inputs]

    def requires(self, module: torch.nn.Module) -> None:
        known = wrappable_modules(module)
        for change in self.changes:
            if change.action not in ON_MODULE:
                raise misfit(f"{change.action} applies to an exported model, and not to a module")
            if change.module not in known:
                raise misfit(
                    f"it changes the module {change.module}, which this model does not have"
                )

    def apply(self, module: torch.nn.Module) -> torch.nn.Module:
        widened = [change for change in self.changes if change.action == "keep_fp32"]
        places = frozenset((op.module, op.op, op.nth) for change in widened for op in change.ops)
        survey = RegionSurvey(places)
        survey.run(module, self.samples)
        require_addresses(widened, {call.address for call in survey.calls})
        can_share = survey.written.isdisjoint(dict(module.named_parameters()))
        changed = copy_model(module, share_parameters=can_share)
        parts = wrappable_modules(changed)
        for path, part in parts.items() if places else ():
            if path in survey.scopes:
                weights = _kept(changed, sorted(survey.weights[path] - survey.written))
                wrap_forward(part, in_scope, Scope(path, places, weights))
            else:
                wrap_forward(part, followed, path)
        for path in {change.module for change in self.changes if change.action == "run_eagerly"}:
            wrap_forward(parts[path], _uncompiled if path else _own_code_uncompiled)
        return changed


def _kept(model: torch.nn.Module, paths: Sequence[str]) -> tuple[OriginalWeight, ...]:
    parts = (path.rpartition(".") for path in paths)
    weights = tuple(OriginalWeight(model.get_submodule(owner), name) for owner, _, name in parts)
    for weight in weights:
        weight.keep()
    return weights


@torch.compiler.disable
def _uncompiled(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


@torch.compiler.disable(recursive=False)
def _own_code_uncompiled(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The functions and modules that it calls are still compiled."""
    return torch.compiler.disable(forward, recursive=False)(*args, **kwargs)
