"""The fault to reproduce, and the quantizer and lowering with which a draft is built."""

from __future__ import annotations

from dataclasses import dataclass, replace

from numgap.loading.model_spec import ModelSpec
from numgap.pipeline.options import Options
from numgap.results.comparison import Comparison, Finding
from numgap.targets.base import Target

CUSTOM = "custom"


@dataclass(frozen=True)
class Fault:
    """The finding to reproduce, and the comparison of the whole model that showed it."""

    spec: ModelSpec
    target: Target
    options: Options
    whole: Comparison
    finding: Finding


@dataclass(frozen=True)
class Setup:
    scheme: str | None
    """One of the target's, or `CUSTOM` for the user's own quantizer."""
    own_lowering: bool

    @classmethod
    def of(cls, spec: ModelSpec, target: Target, result: Comparison) -> Setup:
        return cls(result.quantize, spec.lower is not None and "lower" in target.takes)

    def plainer(self, target: Target) -> list[Setup]:
        """Returns the setups that need less of the user's code or no quantization, the plainest
        first.
        """
        stock = target.schemes if self.scheme == CUSTOM else ()
        schemes = dict.fromkeys([None, *stock, self.scheme])
        lowerings = dict.fromkeys([False, self.own_lowering])
        setups = (replace(self, scheme=s, own_lowering=own) for own in lowerings for s in schemes)
        return [setup for setup in setups if setup != self]
