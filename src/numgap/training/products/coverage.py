"""Says which of a model's matrix products a simulation has really changed."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from numgap.training.loop.parameters import ModelParameters
from numgap.training.matrices import matrices_of
from numgap.training.plan import LayerPlan, SharedState
from numgap.training.products.float8 import is_float8

_MOST_NAMED = 4


class ProductCoverage:
    """Each weight matrix stands for its products, and so does each expert's part of a weight."""

    def __init__(
        self, plans: Sequence[LayerPlan], parameters: ModelParameters, run: SharedState
    ) -> None:
        self._plans, self._parameters, self._run = plans, parameters, run
        self._is_simulated = any(plan.caster or _modifies(plan) for plan in plans)
        self._text: str | None = None
        self._count = -1

    def text(self) -> str | None:
        """Returns None if nothing is simulated."""
        if self._is_simulated and self._count != len(self._run.changed):
            self._count, self._text = len(self._run.changed), self._described()
        return self._text

    def _described(self) -> str:
        changed = {(layer.module, layer.weight_name) for layer in self._run.changed}
        shares: dict[int, float] = {}
        for plan in self._plans:
            layer = plan.layer
            # An expert that has not had a token yet is cast once it has one.
            is_cast = (layer.module, layer.weight_name) in changed and (
                layer in self._run.changed or (layer.expert is not None and plan.is_changed())
            )
            for weight in layer.gemm_weights():
                part = 1 if layer.expert is None else 1 / len(weight)
                shares[id(weight)] = shares.get(id(weight), 0) + part * is_cast
            for weight in matrices_of(layer.module).values():
                shares.setdefault(id(weight), 0)
        weights = {
            p: min(shares[id(p.tensor)], 1)
            for p in self._parameters.current()
            if id(p.tensor) in shares
        }
        sizes = {p: 0 if nn.parameter.is_lazy(p.tensor) else p.tensor.numel() for p in weights}
        covered = sum(sizes[p] * share for p, share in weights.items())
        missed = sorted((p for p in weights if weights[p] < 0.999), key=lambda p: -sizes[p])
        percent = min(100 * covered / max(sum(sizes.values()), 1), 99.9 if missed else 100)
        names = ", ".join(p.path for p in missed[:_MOST_NAMED])
        more = f" and {len(missed) - _MOST_NAMED} more" if len(missed) > _MOST_NAMED else ""
        real = sum(is_float8(plan.layer.module) for plan in self._plans)
        sentences = [
            f"The simulation covers the products of {len(weights) - len(missed)} of the model's "
            f"{len(weights)} weight matrices, {percent:.3g}% by size.",
            f"NOT simulated: {names}{more}." * bool(missed),
            f"Of those, {real} run in torchao's real float8." * bool(real),
            "Products of two activations, as in attention, are never cast.",
        ]
        return " ".join(filter(None, sentences))


def _modifies(plan: LayerPlan) -> bool:
    return any(bound.use.tensor for actors in plan.actors.values() for bound in actors)
