"""What numgap needs from a runtime: build, run and observe. A target judges nothing."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from numgap.errors import InputError, TargetError

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torch.nn import Module

    from numgap.frontend.eager.control_flow import ControlFlowPath
    from numgap.frontend.eager.mixed_precision import Mixture
    from numgap.ir.inputs import Inputs
    from numgap.ir.trace import Trace
    from numgap.passes.program import Program
    from numgap.results.comparison import StageName
    from numgap.results.delegation import Lowered
    from numgap.results.recipe import Action, Change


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
    changes: tuple[Change, ...] = ()
    """A recipe's. Those for the graph are in `program` already."""
    memory: float | None = None
    """Megabytes that the runtime may spend on probes at once."""
    stays_loaded: bool = False
    """More runs follow, so a program without state is worth keeping in the runtime."""


@dataclass(frozen=True)
class ModuleJob:
    model: Module
    """On the CPU. It may be the user's own, so run a copy."""
    samples: list[Inputs]
    flows: list[ControlFlowPath]
    settings: Settings
    changes: tuple[Change, ...] = ()
    """A recipe's, for the target to apply to its copy of the model."""
    mixture: Mixture | None = None
    """Set if the user's model had narrow weights. What was in float32 beside them stays so."""
    compiled_as: Module | None = None
    """What `torch.compile` returned, if the user gave that. It holds their options."""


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
    remedies: tuple[Action, ...] = ()
    """The actions that a recipe for it may have."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        return None


class ModuleTarget(AnyTarget, abc.ABC):
    """Runs the module itself, so the model need not export."""

    compiles = False
    """The model can tell, by `torch.compiler.is_compiling()`."""
    lowers_precision = False
    """It changes the number format, so the reference must be in float32."""

    @abc.abstractmethod
    def run(self, job: ModuleJob) -> list[Trace]:
        """Feed the samples in order to one copy of the model. Returns a trace for each route."""

    @abc.abstractmethod
    def outputs(self, job: ModuleJob) -> list[list[Any]]:
        """Each sample's outputs as a user gets them, with the attention layers' fast path."""

    def size(self, job: ModuleJob) -> int | None:
        """The bytes of the tensors that the model holds on this target."""
        return None

    def latency(self, job: ModuleJob) -> float | None:
        """The median seconds of a call with the first sample."""
        return None


class Target(AnyTarget, abc.ABC):
    """Builds an artefact from the exported model, and runs that."""

    folds_weights = True
    """It takes a quantized model's weights as integers, and not as floats to be rounded."""
    is_prebuilt = False
    """Its artefact was built elsewhere, so `build` only checks it, and nothing is cached."""
    recorded_samples: Sequence[int] | None = None
    """Set if it only reads back a run that was made elsewhere: the data's samples in that run."""
    ships_as: tuple[str, ...] = ()
    """The keys of `artefact` that are known before a build."""

    @property
    def runs_any_sample(self) -> bool:
        return self.recorded_samples is None

    def export(self, *arguments: Any, **options: Any) -> ExportedProgram:
        """Takes what `torch.export.export` takes, and exports as this target's users do."""
        import torch

        return torch.export.export(*arguments, **options)

    def quantizer(self, scheme: str) -> Any:
        """The PT2E quantizer for one of `schemes`."""
        raise InputError(f"The target {self.name} has no quantizer. Leave out --quantize.")

    @abc.abstractmethod
    def build(self, job: Job) -> None:
        """Write the artefact, and whatever `run` must know about it, into the job's folder."""

    @abc.abstractmethod
    def run(self, job: Job, samples: Sequence[Sequence[Any]]) -> Trace:
        """Feed flattened samples in order to one loaded program, and observe what it can."""

    def lowering(self, changes: Sequence[Change]) -> AbstractContextManager[None]:
        """While it is open, any lowering follows the marks that these changes left on nodes."""
        return nullcontext()

    def artefact(self, folder: Path) -> dict[str, Path]:
        """The files of a build that ship, by the relative paths that they ship under."""
        return {}

    def latency(self, job: Job, sample: Sequence[Any]) -> float | None:
        """The median seconds of a call of the built program. None if it does not really run."""
        return None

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
