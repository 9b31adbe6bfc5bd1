"""What numgap needs from a runtime: build, run and observe. A target judges nothing."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from numgap.errors import InputError, TargetError

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torch.nn import Module

    from numgap.graph.program import Program
    from numgap.graph.routes import Route
    from numgap.results.comparison import StageName
    from numgap.results.delegation import Lowered
    from numgap.results.inputs import Inputs
    from numgap.results.trace import Trace


@dataclass(frozen=True)
class Settings:
    """Options that only some targets take."""

    autocast: bool = False
    device: str | None = None
    compute_units: str | None = None


@dataclass(frozen=True)
class Job:
    program: Program
    folder: Path
    """Empty before the build. Its files are all that a cached build brings back."""
    lower: Callable[[ExportedProgram], Any] | None
    """The user's own lowering."""
    timeout: float
    """Seconds that loading the program, or one call of it, may take."""
    settings: Settings
    variant: Callable[[str, Callable[[Path], None]], AbstractContextManager[Path]]
    """From a label and a function that fills a folder to a further build, cached like the first."""


@dataclass(frozen=True)
class ModuleJob:
    model: Module
    """On the CPU. It may be the user's own, so run a copy."""
    samples: list[Inputs]
    routes: list[Route]
    settings: Settings


class AnyTarget:
    """Registered under the entry point group `numgap.targets`.

    It is entered before the model is loaded, so that it can start a child process early.
    """

    name: str
    packages: tuple[str, ...] = ()
    """Distributions whose versions a build depends on."""
    schemes: tuple[str, ...] = ()
    """What `--quantize` may be."""
    takes: tuple[str, ...] = ()
    """The fields of `Settings` that it reads, and `lower` if it calls the user's."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        return None


class ModuleTarget(AnyTarget, abc.ABC):
    """Runs the module itself, so the model need not export."""

    narrows = False
    """It changes the number format, so the reference must be in float32."""

    @abc.abstractmethod
    def run(self, job: ModuleJob) -> list[Trace]:
        """Feed the samples in order to one copy of the model. Returns a trace for each route."""


class Target(AnyTarget, abc.ABC):
    """Builds an artefact from the exported model, and runs that."""

    folds_weights = True
    """It takes a quantized model's weights as integers, and not as floats to be rounded."""

    def quantizer(self, scheme: str) -> Any:
        """The PT2E quantizer for one of `schemes`."""
        raise InputError(f"The target {self.name} has no quantizer. Leave out --quantize.")

    @abc.abstractmethod
    def build(self, job: Job) -> None:
        """Write the artefact, and whatever `run` must know about it, into the job's folder."""

    @abc.abstractmethod
    def run(self, job: Job, samples: Sequence[Sequence[Any]]) -> Trace:
        """Feed flattened samples in order to one loaded program, and observe what it can."""

    def earlier_runs(
        self, job: Job, samples: Sequence[Sequence[Any]]
    ) -> Iterator[tuple[StageName, Trace]]:
        """Runs of the forms that the model had on its way to the artefact, earliest first.

        Asked for only if `run` gave no match, to find the stage that made each fault.
        """
        return iter(())

    def delegated(self, job: Job) -> Lowered:
        """The nodes of the built program, and where each runs."""
        raise InputError(f"The target {self.name} delegates nothing. Choose another.")

    def profile(self, folder: Path, sample: Sequence[Any], timeout: float) -> Path:
        """Run the program in `folder` a few times, and return the ETDump of those runs."""
        raise TargetError(f"The target {self.name} has no profiler.", "run")
