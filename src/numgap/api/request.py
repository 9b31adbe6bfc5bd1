"""The request that the API and the command line both make, and the checks of its options."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from numgap.errors import InputError
from numgap.loading.choices import Hooks, Workload
from numgap.pipeline.options import Options
from numgap.pipeline.other_sides import is_pte, other_side
from numgap.results.stored.recipe_file import as_recipe
from numgap.storage.full_disk import explaining_full_disk
from numgap.targets.base import Settings, Target
from numgap.targets.open import OpenTarget
from numgap.targets.registry import find_target

if TYPE_CHECKING:
    from numgap.loading.model_spec import ModelSpec

TargetChoice = str | Target | type[Target]
T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Request:
    """A model and all that the user said about it. Making one does not import torch."""

    model: Any
    inputs: Any
    target: Any
    """A `TargetChoice`, a list of them, or None."""
    hooks: Hooks
    options: Options

    @classmethod
    def of(cls, model: Any, inputs: Any = None, target: Any = None, **given: Any) -> Request:
        """Takes arguments by the names that `numgap.compare` and the commands give them."""

        def take(kind: Any) -> Any:
            names = given.keys() & {field.name for field in dataclasses.fields(kind)}
            return kind(**{name: given.pop(name) for name in names})

        if is_pte(given.get("against")) and given.get("pte") is None:
            given["pte"] = given.pop("against")
        for name in ("out", "baseline", "pte", "recorded"):
            if given.get(name) is not None:
                given[name] = Path(given[name]).expanduser()
        given["recipe"] = as_recipe(given.get("recipe"))
        hooks, settings, workload = take(Hooks), take(Settings), take(Workload)
        options = Options(settings=settings, workload=workload, **given)
        return cls(model, inputs, target, hooks, options)

    def __post_init__(self) -> None:
        options = self.options
        if options.quantize is not None and self.hooks.quantizer is not None:
            raise InputError("Both `quantize` and `quantizer` are given. Leave one out.")
        if options.shares not in ("output", "metric"):
            raise InputError(f"--shares is {options.shares!r}. Choose output or metric.")
        if options.memory is not None and not options.memory > 0:
            raise InputError(f"--memory is {options.memory}. Give a positive number of megabytes.")
        if not 0 < options.timeout < 1e9:
            raise InputError(
                f"The timeout is {options.timeout}. Give a positive number of seconds."
            )
        if self.hooks.loss is not None and not options.backward:
            raise InputError("`loss` starts a backward pass. Add backward=True, or leave it out.")
        if options.backward and options.recipe is not None:
            raise InputError("A recipe is for inference. Leave out --recipe or --backward.")
        if options.backward and options.shares == "metric":
            raise InputError("--backward divides the gradients' error. Leave out --shares metric.")
        if options.feature_dirs and options.watch is None:
            raise InputError("Features run only where a config names them. Give one to watch.")

    def one_target(self, refusal: str = "") -> Target:
        """Returns the named target, or the one for a built program.

        `refusal` is the error's message if the request names several.
        """
        choice, workload = self.target, self.options.workload
        if refusal and (isinstance(choice, list | tuple) or "," in _name(choice)):
            raise InputError(refusal)
        if workload.against is not None:
            return self._other_side()
        if workload.pte or workload.recorded:
            from numgap.pipeline.prebuilt_targets import standing_in

            built = {"pte": workload.pte, "recorded": workload.recorded}
            return standing_in(_name(choice) or None, method=workload.method, **built)
        if choice is None:
            raise InputError("No target is named. Give one, such as --target xnnpack.")
        return find_target(choice)

    def _other_side(self) -> Target:
        options, workload = self.options, self.options.workload
        building = {
            "--target": self.target,
            "--quantize": options.quantize,
            "--recipe": options.recipe,
            "--pte": workload.pte,
            "--recorded": workload.recorded,
            "--calibration": workload.calibration,
        }
        if given := next((name for name, value in building.items() if value is not None), None):
            raise InputError(f"--against runs the other side as it is. Leave out {given}.")
        return other_side(workload.against)

    @contextlib.contextmanager
    def opened(self, *targets: Target) -> Iterator[ModelSpec]:
        """Starts the targets, and loads the model with its data."""
        # Mistakes in the options are caught before torch is imported, which takes seconds.
        self._check_fit(targets)
        self.options.announce("Loading the model")
        with explaining_full_disk(), contextlib.ExitStack() as stack:
            for target in targets:
                stack.enter_context(target)
            import torch

            # Shares need gradients, whatever mode the caller is in.
            stack.enter_context(torch.inference_mode(False))
            spec = stack.enter_context(self.loaded(*targets))
            if self.options.shares == "metric" and spec.metric is None and spec.task is None:
                raise InputError("--shares metric needs a metric(reference, output), or a --task.")
            yield spec

    def loaded(self, *targets: Target) -> contextlib.AbstractContextManager[ModelSpec]:
        """Loads the model with its data, in the form that these targets take."""
        from numgap.loading.workload import open_workload

        exports = any(target.exports for target in targets)
        workload = self.options.workload
        # What is exported needs inputs of its shapes, and a second implementation has no cache.
        is_whole = self.options.backward or any(isinstance(t, OpenTarget) for t in targets)
        exports |= any(getattr(target, "is_built_here", False) for target in targets)
        how = {"exports": exports, "is_whole": is_whole}
        return open_workload(self.model, self.inputs, workload, self.hooks, **how)

    def _check_fit(self, targets: Sequence[Target]) -> None:
        scheme = self.options.quantize
        for target in targets:
            if self.options.backward and not target.differentiates:
                raise InputError(
                    f"{getattr(target, 'label', '') or f'The target {target.name}'} runs no "
                    "backward pass. Leave out --backward, or choose eager, fp16, bf16, inductor, "
                    "or a PyTorch model for --against."
                )
            if scheme not in (None, "none", *target.schemes):
                raise InputError(
                    f"The target {target.name} has no quantization named {scheme!r}. "
                    f"Choose from: {', '.join([*target.schemes, 'none'])}."
                )
        for name, value in dataclasses.asdict(self.options.settings).items():
            if value and not any(name in target.takes for target in targets):
                listed = " or ".join(target.name for target in targets)
                raise InputError(f"--{name.replace('_', '-')} is not for {listed}. Leave it out.")


def _name(choice: Any) -> str:
    return choice if isinstance(choice, str) else getattr(choice, "name", "")


@contextlib.contextmanager
def quiet(verbose: bool = False) -> Iterator[None]:
    """Keeps other libraries' warnings and logs out of a call from Python."""
    if verbose:
        yield
        return
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


def quietly(run: Callable[..., T], /, *, verbose: bool, **arguments: Any) -> T:
    """Calls `run` with all arguments of a public function but `verbose`."""
    with quiet(verbose):
        return run(**arguments)
