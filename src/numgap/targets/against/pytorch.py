"""A second PyTorch implementation: a model file, `hf:NAME`, a module or a function."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree as pytree

from numgap.errors import InputError, require
from numgap.frontend.backward.draws import Draws, eager_generator
from numgap.frontend.backward.step import Cotangents, GradientPass
from numgap.frontend.eager.runner import uncompiled
from numgap.frontend.eager.subclass_calls import subclass_weights
from numgap.frontend.eager.traced_calls import traced_calls
from numgap.frontend.export.exporter import buffers_restored, copy_model
from numgap.ir.containers import opened
from numgap.ir.graph import as_output
from numgap.ir.inputs import Inputs
from numgap.ir.raw_trace import RawTrace, RawValue
from numgap.ir.store import keep
from numgap.loading.choices import hub_name
from numgap.loading.model_file import open_model
from numgap.targets.against.parallel.ranks import RankGroup
from numgap.targets.against.parallel.wrappers import has_several_ranks, is_wrapped, uses_collectives
from numgap.targets.against.traced_values import TracedValues
from numgap.targets.base import Job, TracedModel
from numgap.targets.eager.placing import failures_placed
from numgap.targets.open import OpenTarget

_ADVICE = "It gets the model's inputs. Wrap it in a function that gives it what it takes."


class PyTorchSide(OpenTarget):
    differentiates = True

    def __init__(self, given: Any) -> None:
        self._given, self._stack = given, contextlib.ExitStack()
        is_named = isinstance(given, str | os.PathLike)
        self.label = str(given) if is_named else getattr(given, "__name__", type(given).__name__)
        self._example: Inputs | None = None
        self._values = TracedValues()
        self._loss: Any = None
        self._backward: GradientPass | None = None
        self.group: Any = None
        """The ranks that run it together, if the user has named them."""
        self.ranks: RankGroup | None = None
        """Set by `build` if it is a parallel model."""

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def build(self, job: Job) -> None:
        if self.group is not None:
            self._join(self.group)
        with self.ranks.together() if self.ranks else contextlib.nullcontext():
            self._load()
        if self.ranks is None and has_several_ranks() and self._is_parallel(job.traced.samples[0]):
            self._join(torch.distributed.group.WORLD)

    def _join(self, group: Any) -> None:
        self.ranks = self._stack.enter_context(contextlib.closing(RankGroup(group)))

    def _is_parallel(self, sample: Inputs) -> bool:
        def run() -> None:
            with self._from_first_state(copies=False) as model, torch.random.fork_rng(devices=[]):
                _outputs(model, self.inputs_for(sample, []))

        with failures_placed("on the other side", _ADVICE), uncompiled():
            return is_wrapped(self._model) or uses_collectives(run)

    def _load(self) -> None:
        model = self._given
        if name := hub_name(model):
            require("transformers", extra="hf", purpose=f"Loading {model}")
            from numgap.loading.hub.checkpoint import Checkpoint

            model = Checkpoint(name, self.label).model
        elif isinstance(model, str | os.PathLike):
            spec = self._stack.enter_context(open_model(Path(model).expanduser()))
            model, self._example, self._loss = spec.model, spec.example, spec.loss
        if isinstance(model, torch.export.ExportedProgram):
            model = model.module()
        self._model = model if isinstance(model, torch.nn.Module) else _Function(model)

    def follow(self, traced: TracedModel, cotangents: Cotangents) -> None:
        """Learns of the model's run, whose random numbers and backward pass it must repeat."""
        self._traced = traced
        if (backward := traced.backward) is not None:
            self._backward = GradientPass(
                [path for path, _ in self._model.named_parameters()],
                backward.inputs,
                self._loss if self._has_own_loss else backward.loss,
                cotangents,
                draws=Draws(backward.draws.shapes, (0, 1, 0)),
            )

    @property
    def _has_own_loss(self) -> bool:
        """A file that imports the model's loss has none of its own."""
        model_loss = self._traced.backward and self._traced.backward.loss
        codes = (getattr(loss, "__code__", loss) for loss in (self._loss, model_loss))
        places = {(getattr(c, "co_filename", c), getattr(c, "co_firstlineno", 0)) for c in codes}
        return callable(self._loss) and model_loss is not None and len(places) == 2

    def observe(self, samples: Sequence[Inputs]) -> Iterator[RawTrace]:
        notes: list[str] = []
        given = [self.inputs_for(sample, notes) for sample in samples]
        if self.ranks is not None:
            from numgap.targets.against.parallel.run import ParallelRun, batch_size

            rows = self._example and batch_size(self._example)
            run = ParallelRun(self._model, self.ranks, self._traced, rows)
            with self._drawing_alike():
                traces = run.observe(given, self._backward, self._has_own_loss)
            return iter(traces)
        if self._backward is not None:
            return self._with_gradients(given, self._backward, notes)
        return self._forward_only(given, notes)

    def _with_gradients(
        self, given: list[Inputs], backward: GradientPass, notes: list[str]
    ) -> Iterator[RawTrace]:
        if subclass_weights(self._model):
            raise InputError(
                f"{self.label} has quantized weights, which get no gradient. Leave out --backward."
            )
        plain = []
        with failures_placed("on the other side", _ADVICE):
            with self._drawing_alike(), self._from_first_state() as model:
                for number, sample in enumerate(given):
                    result, gradients = backward.run(model, sample.copy(), number)
                    plain.append((_flat(result), [keep(g.detach().cpu()) for g in gradients]))
            with self._drawing_alike(), self._from_first_state() as model, uncompiled():
                calls = list(traced_calls(model, given, keeps_results=True, backward=backward))
        weights = dict(self._model.named_parameters())
        for (outputs, gradients), call in zip(plain, calls, strict=True):
            values, probed, known = self._values.of(call)
            raw = RawTrace(outputs, values, probed, call.output_names, notes=notes)
            for name, gradient in zip(backward.names, call.outputs[len(probed) :], strict=True):
                # One that the forward pass never reads is in no trace.
                leaf = known.get(name) or RawValue(name, weights[name].detach().cpu())
                leaf.module, leaf.gradients = name.rpartition(".")[0], (gradient,)
                leaf.stops_gradient = name in weights and not weights[name].requires_grad
                raw.leaves.append(leaf)
            raw.plain_gradients = gradients
            yield raw

    @contextlib.contextmanager
    def _drawing_alike(self) -> Iterator[None]:
        """Refuses a side that draws other random numbers than the model."""
        draws = self._backward.draws if self._backward else Draws()
        draws.followed.clear()
        with torch.random.fork_rng(devices=[]), eager_generator(draws):
            before = torch.get_rng_state()
            yield
            is_random = not before.equal(torch.get_rng_state())
        if is_random or draws.strays or draws.shapes.keys() - draws.followed:
            other = " other" if self._backward else ""
            raise InputError(
                f"{self.label} draws{other} random numbers{' than the model' * bool(other)}, so "
                "no two runs can be compared. Call eval() on both, or pass the noise in."
            )

    def _forward_only(self, given: list[Inputs], notes: list[str]) -> Iterator[RawTrace]:
        with failures_placed("on the other side", _ADVICE), torch.random.fork_rng(devices=[]):
            before = torch.get_rng_state()
            with self._from_first_state() as model:
                plain = [_outputs(model, sample) for sample in given]
            if not before.equal(torch.get_rng_state()):
                raise InputError(
                    f"{self.label} draws random numbers, so no two runs can be compared. Call its "
                    "eval(), or pass the noise in."
                )
            with self._from_first_state() as model, uncompiled():
                joins = bool(subclass_weights(model))
                calls = list(traced_calls(model, given, keeps_results=True, joins_subclasses=joins))
        for outputs, call in zip(plain, calls, strict=True):
            values, probed, _ = self._values.of(call)
            yield RawTrace(outputs, values, probed, call.output_names, notes=notes)

    @property
    def float_model(self) -> torch.nn.Module | None:
        """Its module, if that could serve as the reference."""
        is_plain = not (isinstance(self._model, _Function) or subclass_weights(self._model))
        return self._model if is_plain else None

    def inputs_for(self, sample: Inputs, notes: list[str]) -> Inputs:
        return self._in_its_formats(self._as_it_takes(sample, notes))

    @contextlib.contextmanager
    def _from_first_state(self, *, copies: bool = True) -> Iterator[torch.nn.Module]:
        # A function reaches the user's own modules, whatever is copied.
        if isinstance(self._model, _Function) or not copies:
            with buffers_restored(self._model):
                yield self._model
        else:
            private = copy_model(self._model, share_parameters=True)
            if not isinstance(private, torch.jit.ScriptModule):
                private.register_forward_hook(lambda _, given, result: _with_tensors(result))
            yield private

    def _as_it_takes(self, sample: Inputs, notes: list[str]) -> Inputs:
        """Where its parameters have other names, the inputs go by position."""
        model = self._model
        try:
            model = model.module if isinstance(model, DistributedDataParallel) else model
            signature = inspect.signature(getattr(model, "_orig_mod", model).forward)
        except (TypeError, ValueError):
            return sample
        known = {key: value for key, value in sample.kwargs.items() if key in signature.parameters}
        flat = (*sample.args, *sample.kwargs.values())
        shortened = (Inputs(flat[:count], {}) for count in range(len(flat), 0, -1))
        for inputs in (sample, Inputs(sample.args, known), *shortened):
            count = len(inputs.args) + len(inputs.kwargs)
            if (count or not flat) and _binds(signature, inputs):
                if count < len(flat):
                    notes.append(f"The other side takes only {count} of the {len(flat)} inputs.")
                return inputs
        return sample

    def _in_its_formats(self, sample: Inputs) -> Inputs:
        """Floats get the format of its own example inputs, or else of its first weight."""
        if isinstance(self._model, _Function):
            return sample
        weights = [weight for weight in self._model.parameters() if weight.is_floating_point()]
        own = _floats(self._example) if self._example else []
        formats = iter(own if len(own) == len(_floats(sample)) else [])

        def placed(tensor: Tensor) -> Tensor:
            like = next(formats, weights[0] if weights else tensor) if _floats(tensor) else tensor
            return tensor.to(weights[0].device if weights else tensor.device, like.dtype)

        return sample.map(placed)


class _Function(torch.nn.Module):
    """Holds the modules that a function uses, so that its operators get their paths."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function
        self.register_forward_hook(lambda _, given, result: _with_tensors(result))
        for name, value in _used_by(function).items():
            if isinstance(value, torch.nn.Module) and not hasattr(self, name):
                self.add_module(name, value)


def _with_tensors(result: Any) -> Any:
    """A port may return the arrays of NumPy, JAX or MLX."""

    def is_array(leaf: Any) -> bool:
        return hasattr(leaf, "__array__") and not isinstance(leaf, Tensor)

    if not pytree.tree_any(is_array, result):
        return result
    return pytree.tree_map_only(is_array, lambda each: torch.from_numpy(numpy.array(each)), result)


def _used_by(function: Any) -> dict[str, Any]:
    if isinstance(function, functools.partial):
        given = {f"argument_{index}": value for index, value in enumerate(function.args)}
        return _used_by(function.func) | given | function.keywords
    if inspect.ismethod(function):
        owner = function.__self__
        return {"self": owner} if isinstance(owner, torch.nn.Module) else _used_by(owner)
    if inspect.isfunction(function):
        reached = inspect.getclosurevars(function)
        return {**reached.globals, **reached.nonlocals}
    return getattr(function, "__dict__", {})


def _binds(signature: inspect.Signature, inputs: Inputs) -> bool:
    try:
        signature.bind(*inputs.args, **inputs.kwargs)
    except TypeError:
        return False
    return True


def _floats(nested: Any) -> list[Tensor]:
    leaves = pytree.tree_leaves(tuple(nested) if isinstance(nested, Inputs) else nested)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]


@torch.no_grad()
def _outputs(model: torch.nn.Module, sample: Inputs) -> list[Tensor]:
    given = sample.copy()
    return _flat(model(*given.args, **given.kwargs))


def _flat(result: Any) -> list[Tensor]:
    leaves = pytree.tree_leaves(opened(result))
    return [as_output(leaf).detach().to("cpu", copy=True) for leaf in leaves]
