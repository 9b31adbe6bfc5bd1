"""A model with everything that the user said about it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from numgap.errors import InputError
from numgap.frontend.export.exporter import buffers_restored
from numgap.ir.inputs import Inputs, flat_inputs
from numgap.loading.data.dataset import Dataset
from numgap.results.workload import Task
from numgap.storage.limits import DEEPEST_MODULES, check_nesting


@dataclass(frozen=True)
class ModelSpec:
    name: str
    model: torch.nn.Module | ExportedProgram
    example: Inputs
    samples: list[Inputs] | None = None
    dynamic_shapes: Any = None
    quantizer: Callable[[], Any] | None = None
    """Makes the user's quantizer. Deferred, since importing one takes seconds."""
    lower: Callable[[ExportedProgram], Any] | None = None
    metric: Callable[[Any, Any], Any] | None = None
    preprocess: Callable[[Any], Any] | None = None
    """From a text, an image or a sound to the inputs of a call."""
    unroll: Callable[[Inputs], list[Inputs]] | None = None
    """From a prompt to all the calls that decode it."""
    own_texts: Callable[[], list[Inputs]] | None = None
    """Lets a language model sample texts. Each is a call from its first state."""
    task: Task | None = None
    data: Dataset | None = None
    """Samples that are read as they are needed, in place of `samples`."""
    drawn_from: Dataset | None = None
    """The data that `samples` are a part of. It calibrates as if it were `data`."""
    calibration: Dataset | None = None
    notes: tuple[str, ...] = ()
    loss: Any = None
    """What a backward pass starts from: a function of the model's output."""
    tracked_inputs: tuple[int, ...] = ()
    """The positions of the flattened example inputs that required a gradient."""

    def loss_function(self) -> Callable[[Any], Any] | None:
        """Only a backward pass needs it, so until then another use of the name is no mistake."""
        if self.loss is not None and not callable(self.loss):
            raise InputError(
                f"The `loss` of {self.name} is of type {type(self.loss).__name__}. Make it a "
                "function of the model's output, or rename it if it means something else."
            )
        return self.loss

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Restores the model's buffers afterwards, and the random numbers that quantizers draw."""
        with torch.random.fork_rng(devices=[]), buffers_restored(self.model):
            yield


def spec_of(model: object, inputs: object, name: str | None = None) -> ModelSpec:
    if isinstance(model, ExportedProgram):
        if inputs is None and model.example_inputs is None:
            raise InputError(
                "The exported program holds no example inputs. Load it in a model file whose "
                "build() returns (program, example_inputs), or pass `inputs` to numgap.compare."
            )
        example = Inputs(*model.example_inputs).copy() if inputs is None else as_inputs(inputs)
        return ModelSpec(name or "ExportedProgram", model, example)
    if not isinstance(model, torch.nn.Module):
        raise InputError(
            f"The model is of type {type(model).__name__}. Give a torch.nn.Module, an "
            "ExportedProgram, or the path of a .py or .pt2 file."
        )
    if inputs is None:
        raise InputError("The model has no example inputs. Give a tuple of its arguments.")
    if any(path.count(".") >= DEEPEST_MODULES for path, _ in model.named_modules()):
        raise InputError(
            f"The model's modules are nested more than {DEEPEST_MODULES} deep. Put those that "
            "follow each other into one Sequential."
        )
    example, name = as_inputs(inputs), name or type(model).__name__
    return ModelSpec(name, model, example, tracked_inputs=tracked_inputs(inputs))


def tracked_inputs(given: object) -> tuple[int, ...]:
    leaves = flat_inputs(_arguments(given))
    return tuple(at for at, leaf in enumerate(leaves) if getattr(leaf, "requires_grad", False))


def as_inputs(given: object) -> Inputs:
    """Returns a private copy of positional arguments, keyword arguments or a lone tensor."""
    check_nesting(given, "An input")
    return _arguments(given).copy()


def _arguments(given: object) -> Inputs:
    if isinstance(given, torch.Tensor):
        return Inputs((given,), {})
    if isinstance(given, tuple | list):
        return Inputs(tuple(given), {})
    if isinstance(given, Mapping):
        return Inputs((), dict(given))
    raise InputError(
        f"Inputs of type {type(given).__name__} cannot be used. Give a tuple of positional "
        "arguments, a dict of keyword arguments or one tensor."
    )


def as_samples(given: object) -> list[Inputs]:
    if isinstance(given, torch.Tensor | Mapping | str) or not isinstance(given, Iterable):
        raise InputError(
            f"The samples are of type {type(given).__name__}. Give a list with the inputs of "
            "each call, such as [(x1,), (x2,)]."
        )
    samples = [as_inputs(item) for item in given]
    if not samples:
        raise InputError("There are no samples. Give at least one, or none to use the example.")
    return samples
