"""Checks the options, starts the target and loads the model, for any run on a target."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from numgap.errors import InputError
from numgap.pipeline.data.selection import held
from numgap.pipeline.options import Options
from numgap.storage.full_disk import explaining_full_disk
from numgap.targets.base import AnyTarget, Target
from numgap.targets.registry import find_target

if TYPE_CHECKING:
    from numgap.loading.model_spec import ModelSpec
    from numgap.pipeline.exported_run import StagedRun


def amending(
    inputs: Any, quantize: str | None, *, samples: Any = None, quantizer: Any = None, **hooks: Any
) -> Callable[[ModelSpec], ModelSpec]:
    """Arguments of a Python call take the place of a model file's functions."""
    if quantize is not None and quantizer is not None:
        raise InputError("Both `quantize` and `quantizer` are given. Leave one out.")

    def amend(spec: ModelSpec) -> ModelSpec:
        from numgap.loading.model_spec import as_inputs, as_samples

        given: dict[str, Any] = hooks | {
            "example": None if inputs is None else as_inputs(inputs),
            "samples": None if samples is None else as_samples(samples),
            "quantizer": None if quantizer is None else lambda: quantizer,
        }
        return dataclasses.replace(spec, **{k: v for k, v in given.items() if v is not None})

    return amend


@contextlib.contextmanager
def opened_run(
    model: object,
    inputs: object,
    name: str,
    options: Options,
    amend: Callable[[ModelSpec], ModelSpec],
) -> Iterator[StagedRun]:
    target = find_target(name)
    if not isinstance(target, Target):
        raise InputError(f"The target {target.name} delegates nothing. Choose another.")
    with opened_spec(model, inputs, [target], options, amend) as spec:
        from numgap.pipeline.exported_run import StagedRun

        with undisturbed(spec):
            yield StagedRun(held(spec), target, options)


@contextlib.contextmanager
def opened_spec(
    model: object,
    inputs: object,
    targets: Sequence[AnyTarget],
    options: Options,
    amend: Callable[[ModelSpec], ModelSpec],
) -> Iterator[ModelSpec]:
    # Mistakes in the options are caught before torch is imported, which takes seconds.
    _check_options(targets, options)
    options.announce("Loading the model")
    with explaining_full_disk(), contextlib.ExitStack() as stack:
        for target in targets:
            stack.enter_context(target)
        import torch

        from numgap.loading.workload import open_workload

        # Shares need gradients, whatever mode the caller is in.
        stack.enter_context(torch.inference_mode(False))
        exports = any(isinstance(target, Target) for target in targets)
        opened = open_workload(model, inputs, options.workload, amend, exports=exports)
        spec = stack.enter_context(opened)
        if options.shares == "metric" and spec.metric is None and spec.task is None:
            raise InputError("--shares metric needs a metric(reference, output), or a --task.")
        yield spec


@contextlib.contextmanager
def undisturbed(spec: ModelSpec) -> Iterator[None]:
    import torch

    from numgap.frontend.export.exporter import buffers_restored

    # Quantizers draw random numbers, which must not shift the caller's.
    with torch.random.fork_rng(devices=[]), buffers_restored(spec.model):
        yield


def _check_options(targets: Sequence[AnyTarget], options: Options) -> None:
    for target in targets:
        if options.quantize not in (None, "none", *target.schemes):
            raise InputError(
                f"The target {target.name} has no quantization named {options.quantize!r}. "
                f"Choose from: {', '.join([*target.schemes, 'none'])}."
            )
    for name, value in dataclasses.asdict(options.settings).items():
        if value and not any(name in target.takes for target in targets):
            listed = " or ".join(target.name for target in targets)
            raise InputError(f"--{name.replace('_', '-')} is not for {listed}. Leave it out.")
    if options.shares not in ("output", "metric"):
        raise InputError(f"--shares is {options.shares!r}. Choose output or metric.")
    if options.memory is not None and not options.memory > 0:
        raise InputError(f"--memory is {options.memory}. Give a positive number of megabytes.")
    if not 0 < options.timeout < 1e9:
        raise InputError(f"The timeout is {options.timeout}. Give a positive number of seconds.")
