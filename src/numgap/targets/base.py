"""What numgap needs from a runtime: build, run and observe. A target judges nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from numgap.errors import InputError, TargetError

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torch.nn import Module

    from numgap.frontend.backward.step import GradientPass
    from numgap.frontend.eager.control_flow import ControlFlowPath
    from numgap.frontend.eager.mixed_precision import Mixture
    from numgap.ir.graph import ReferenceGraph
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
    arm_core: str | None = None


@dataclass(frozen=True)
class StockCode:
    """The source with which a reproducer builds for a target, as that target's users would."""

    title: str
    lowering: str = ""
    """Defines `lower(exported)`."""
    quantizers: Mapping[str, str] = field(default_factory=dict)
    """By scheme. Each defines `quantizer()`."""
    preparation: str = ""
    """Defines `prepare()`, which runs before those, and before the user's own."""
    hides_formats: bool = False
    """It may compute in a narrower format than the model's, without saying so."""


@dataclass(frozen=True)
class TracedModel:
    """What a target gets in place of an exported program, if it runs the module itself."""

    model: Module
    """On the CPU. It may be the user's own, so run a copy."""
    samples: list[Inputs]
    flows: list[ControlFlowPath]
    mixture: Mixture | None = None
    """Set if the user's model had half-precision weights. Its float32 ones stay in float32."""
    compiled_as: Module | None = None
    """What `torch.compile` returned, if the user gave that. It holds their options."""
    dynamic_shapes: Any = None
    backward: GradientPass | None = None
    """Set if each call goes on through a backward pass, whose gradients follow its outputs."""


@dataclass(frozen=True)
class Job:
    source: Program | TracedModel
    folder: Path
    """Empty before the build. Its files are all that a cached build brings back."""
    lower: Callable[[ExportedProgram], Any] | None
    """The user's own lowering."""
    timeout: float
    """Seconds that loading the program, or one call of it, may take."""
    settings: Settings
    variant: Callable[[str, Callable[[Path], None]], AbstractContextManager[Path]]
    """Takes a label and a function that fills a folder, and gives a further, cached build."""
    changes: tuple[Change, ...] = ()
    """The recipe's. Those that rewrite an exported graph are in `program` already."""
    memory: float = 512
    """Megabytes that the runtime may spend on probes at once."""
    stays_loaded: bool = False
    """More runs follow, so a program without state is worth keeping in the runtime."""
    scheme: str | None = None
    """What `--quantize` says, for a target that builds otherwise under it."""

    @property
    def program(self) -> Program:
        assert not isinstance(self.source, TracedModel)
        return self.source

    @property
    def traced(self) -> TracedModel:
        assert isinstance(self.source, TracedModel)
        return self.source


class Target:
    """A runtime, registered under the entry point group `numgap.targets`.

    It is entered before the model is loaded, so that it can start a child process early.
    """

    name: str
    exports = True
    """It builds an exported program. If not, it runs the module itself, and overrides `traces`."""
    packages: tuple[str, ...] = ()
    """Distributions whose versions a build depends on."""
    schemes: tuple[str, ...] = ()
    """What `--quantize` may be."""
    takes: tuple[str, ...] = ()
    """The fields of `Settings` that it reads, and `lower` if it calls the user's."""
    remedies: tuple[Action, ...] = ()
    """The actions that a recipe for it may have."""
    compiles = False
    """The model can tell, by `torch.compiler.is_compiling()`."""
    lowers_precision = False
    """It casts the module, so the reference must be in float32."""
    widens_reference = False
    """It runs the module as it is, so the reference is the traced graph in float64."""
    differentiates = False
    """It can run a backward pass."""
    traces_backward = False
    """It shows that pass operator by operator, and not only the gradients of forward tensors."""
    folds_weights = True
    """It takes a quantized model's weights as integers, and not as floats to be rounded."""
    is_prebuilt = False
    """Its artefact was built elsewhere, so `build` only checks it, and nothing is cached."""
    recorded_samples: Sequence[int] | None = None
    """Set if it only reads back a run that was made elsewhere: the data's samples in that run."""
    ships_as: tuple[str, ...] = ()
    """The keys of `artefact` that are known before a build."""
    delegate: str | None = None
    """The ExecuTorch back end that it lowers to, as a `.pte` names it."""
    emulation: str | None = None
    """What to say if that delegate runs on this computer, in place of its hardware."""
    stock_code: StockCode | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.rest()

    def rest(self) -> None:
        """Free the memory of an idle runtime. The next run starts it again."""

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

    def with_own_quantizer(self, scheme: str) -> Target:
        """The target to use in this one's place, if its runtime quantizes the built file."""
        return self

    def build(self, job: Job) -> None:
        """Write the artefact, and whatever `run` must know about it, into the job's folder."""

    def run(self, job: Job, samples: Sequence[Sequence[Any]]) -> Trace:
        """Feed flattened samples in order to one loaded program, and observe what it can."""
        raise NotImplementedError

    def traces(self, job: Job) -> list[Trace]:
        """Feed a traced model's samples to one copy of it. Returns a trace for each path."""
        raise NotImplementedError

    def outputs(self, job: Job) -> list[list[Any]]:
        """A traced model's outputs as a user gets them, with the attention layers' fast path."""
        raise NotImplementedError

    @staticmethod
    def describe_kernels(graph: ReferenceGraph, trace: Trace, names: Sequence[str]) -> None:
        """Add what is known of the kernels of these operators, which its `delegate` has run."""

    def lowering(self, changes: Sequence[Change]) -> AbstractContextManager[None]:
        """While it is open, any lowering follows the marks that these changes left on nodes."""
        return nullcontext()

    def artefact(self, folder: Path) -> dict[str, Path]:
        """The files of a build that ship, by the relative paths that they ship under."""
        return {}

    def size(self, job: Job) -> int | None:
        """The bytes that ship."""
        return sum(path.stat().st_size for path in self.artefact(job.folder).values()) or None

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
