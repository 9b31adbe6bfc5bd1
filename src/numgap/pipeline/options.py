"""The options of a request. `api.request` makes and checks them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numgap.loading.choices import Workload
from numgap.results.recipe import Recipe
from numgap.targets.base import Settings

DEFAULT_TIMEOUT = 300.0


@dataclass(frozen=True)
class Options:
    quantize: str | None = None
    strict: bool = False
    cache: bool = True
    timeout: float = DEFAULT_TIMEOUT
    out: Path | None = None
    comparator: Callable[[Any, Any], Any] | None = None
    announce: Callable[[str], None] = lambda step: None
    """It is called with each long step as that starts."""
    settings: Settings = field(default_factory=Settings)
    watch: Any = None
    """A config whose inspecting features are run on the sites' tensors."""
    feature_dirs: Any = None
    recipe: Recipe | None = None
    baseline: Path | None = None
    """A stored run that the result must be no worse than."""
    urgent_only: bool = False
    """If there is no fault or overflow, the output's error is not divided among the sites."""
    adds_samples: bool = True
    """Where the given samples could not show a fault, numgap makes some that can."""
    min_snr: float | None = None
    """The command line's bar, for the report to show."""
    source: bool = True
    """The report holds source text and tensors' values."""
    workload: Workload = field(default_factory=Workload)
    shares: str = "output"
    """What is divided among the sites: the `output`'s error, or the `metric`'s change."""
    memory: float | None = None
    """The most megabytes that activations may take."""
    group: Any = None
    """The processes that divide the data among them, or that run a parallel model together."""
    backward: bool = False
    """Gradients are compared too."""
