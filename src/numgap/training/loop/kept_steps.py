"""Keeps a failing step's inputs, random state and weights in a file, and runs it again."""

from __future__ import annotations

import contextlib
import functools
import json
import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from numgap.errors import InputError, summarize
from numgap.results import strict_json
from numgap.results.training.log_folder import KEPT_STEPS, file_of
from numgap.storage.scratch import scratch_folder
from numgap.training import shards
from numgap.training.layers import Layer, layers_of, plain_path
from numgap.training.plan import SharedState
from numgap.training.taps import autograd_graph as graph
from numgap.training.taps.values import floats_in

FORMAT = 1
_KIND = "numgap kept step"
_MOST_OF_A_KIND = 3
_WEIGHT = "weight/"
# The gradient that a weight gets from the loss directly, as from a regularizer.
_PENALTY = "penalty/"


@dataclass
class _KeptCall:
    """One outermost call, such as a micro-batch."""

    data: dict[str, Any]
    nodes: range
    edges: list[graph.GradientEdge] = field(default_factory=list)


class StepKeeper:
    """It copies the weights at every step's start, since a failure shows only after the update."""

    def __init__(self, models: Sequence[nn.Module], run: SharedState) -> None:
        self._models, self._run = models, run
        self._weights: dict[str, Tensor] = {}
        self._tensors: dict[str, Tensor] = {}
        self._calls: list[_KeptCall] = []
        self._kept: Counter[str] = Counter()

    def attach(self, stack: contextlib.ExitStack[Any]) -> bool:
        """Hooks compiled models' wrappers, whose calls no tap sees. Returns whether any is."""
        wrappers = [model for model in self._models if hasattr(model, "_orig_mod")]
        for wrapper in wrappers:
            root, shielded = layers_of([wrapper])[0], self._run.shielded

            def before(_: object, args: Any, kwargs: Any, root: Layer = root) -> None:
                if not self._run.is_paused:
                    self.begin_call(root, args, kwargs)

            stack.enter_context(
                wrapper.register_forward_pre_hook(shielded(before), with_kwargs=True)
            )
            stack.enter_context(
                wrapper.register_forward_hook(shielded(lambda *x: self.end_call(x[2])))
            )
        return bool(wrappers)

    def begin_step(self) -> None:
        self._tensors, self._calls = {}, []

    def begin_call(self, layer: Layer, args: Any, kwargs: Any) -> None:
        for name, tensor in () if self._calls else _state_of(self._models):
            if (copy := self._weights.get(name)) is None or copy.shape != tensor.shape:
                copy = self._weights[name] = torch.empty(
                    tensor.shape, dtype=tensor.dtype, device="cpu"
                )
            copy.copy_(tensor)
        device = _device_of(layer.module)
        is_cast = torch.is_autocast_enabled(device.type)
        data = {
            "layer": layer.name,
            "evaluating": [name for name, m in layer.module.named_modules() if not m.training],
            "has_gradients": torch.is_grad_enabled(),
            "autocast": str(torch.get_autocast_dtype(device.type)) if is_cast else None,
            "arguments": self._encoded((args, kwargs)),
            "random": self._encoded(_random_state(device)),
            "gradients": {},
        }
        start = graph.next_node_number()
        self._calls.append(_KeptCall(data, range(start, start)))

    def end_call(self, output: Any) -> None:
        if self._calls and not (call := self._calls[-1]).nodes:
            call.nodes = range(call.nodes.start, graph.next_node_number())
            call.edges = [(tensor.grad_fn, tensor.output_nr) for tensor in floats_in(output)]

    def begin_backward(self, roots: Sequence[Tensor]) -> None:
        """Keeps the gradients that the loss hands to the outputs, as its targets are unseen."""
        outputs = {
            edge: functools.partial(self._add_gradient, call, index)
            for call in self._calls
            for index, edge in enumerate(call.edges)
            if edge[0] is not None
        }
        for root in roots:
            if keep := outputs.get((root.grad_fn, root.output_nr)):
                keep(torch.ones_like(root))

        def is_outside(number: int) -> bool:
            return not any(number in call.nodes for call in self._calls)

        names = {id(tensor): name for name, tensor in _named_tensors(self._models)}
        for term in graph.crossings([root.grad_fn for root in roots], is_outside):
            if term.edge in outputs:
                graph.on_term(term, outputs[term.edge])
            elif name := names.get(id(graph.leaf_of(term.edge[0]))):
                graph.on_term(term, functools.partial(self._add_penalty, _PENALTY + name))

    def save(self, kind: str) -> None:
        """Writes the step, if it is among the first three with an event of this kind."""
        run = self._run
        self._kept[kind] += 1
        if run.folder is None or self._kept[kind] > _MOST_OF_A_KIND:
            return
        if not self._calls:
            run.warn(
                f"Step {run.step} is not kept, since its call was compiled. Give watch() the "
                "module that torch.compile returns."
            )
            return
        folder = run.folder / KEPT_STEPS
        path = file_of(folder, f"step_{run.step:06d}.safetensors", run.ranks.rank)
        calls = json.dumps([call.data for call in self._calls])
        details = {"kind": _KIND, "format": str(FORMAT), "event": kind, "calls": calls}
        tensors = {_WEIGHT + name: weight for name, weight in self._weights.items()} | self._tensors
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with scratch_folder(folder) as drafts:
                save_file(tensors, drafts / "draft", details)
                (drafts / "draft").replace(path)
        except (OSError, SafetensorError) as error:
            run.warn(f"Step {run.step} is not kept: cannot write {path} ({summarize(error)}).")

    def _add_gradient(self, call: _KeptCall, index: int, gradient: Tensor) -> None:
        if key := call.data["gradients"].get(str(index)):
            self._tensors[key["tensor"]] += _host_copy(gradient)
        else:
            call.data["gradients"][str(index)] = self._encoded(gradient)

    def _add_penalty(self, key: str, gradient: Tensor) -> None:
        self._tensors[key] = self._tensors.get(key, 0) + _host_copy(gradient)

    def _encoded(self, value: Any) -> Any:
        """Returns JSON data, in which a tensor is its key in the file."""
        if isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested:
            key = f"tensor/{len(self._tensors)}"
            self._tensors[key] = _host_copy(value)
            return {"tensor": key, "is_cpu": value.is_cpu, "requires_grad": value.requires_grad}
        if isinstance(value, Mapping):
            return {"dict": [self._encoded([key, item]) for key, item in value.items()]}
        if type(value) in (list, tuple):
            items = [self._encoded(item) for item in value]
            return items if type(value) is list else {"tuple": items}
        if value is None or type(value) in (bool, int, float, str):
            return value
        self._run.warn(
            f"The model takes a {type(value).__name__}, which cannot be kept for a replay. Give it "
            "tensors, in lists, tuples or dicts."
        )
        return {"missing": type(value).__name__}


def replay_step(
    path: Path, models: Sequence[nn.Module], loss: Callable[[Any], Tensor] | None
) -> list[Any]:
    tensors, calls = _read(path)
    state = dict(_state_of(models))
    kept = {key.removeprefix(_WEIGHT): x for key, x in tensors.items() if key.startswith(_WEIGHT)}
    for name in sorted(state.keys() | kept.keys()):
        ours, theirs = (
            (x[name].dtype, list(x[name].shape)) if name in x else "nothing" for x in (state, kept)
        )
        if ours != theirs:
            raise InputError(
                f"For {name!r}, {path} has {theirs} and the model {ours}. Build the model as the "
                "run did."
            )
    layers = {name: x for x in layers_of(models) for name in (x.engine_name, x.name) if not x.host}
    if unknown := [call["layer"] for call in calls if call["layer"] not in layers]:
        raise InputError(f"The model has no layer {unknown[0]!r}. Build it as the run did.")
    modules = [layers[call["layer"]].module for call in calls]
    pairs = zip(calls, modules, strict=True)
    decoded = [_decoded(list(map(c.get, ("arguments", "random"))), tensors, m) for c, m in pairs]
    for name, tensor in state.items():
        tensor.copy_(kept[name])
    for model in models:
        model.zero_grad()
    outputs = []
    for call, module, ((args, kwargs), state) in zip(calls, modules, decoded, strict=True):
        with _as_it_was(module, call, state):
            outputs.append(module(*args, **kwargs))
            value = loss(outputs[-1]) if loss and call["has_gradients"] else None
        if value is not None:
            value.backward()
        elif gradients := call["gradients"]:
            results = floats_in(outputs[-1])
            given = _decoded(list(gradients.values()), tensors, module)
            torch.autograd.backward([results[int(index)] for index in gradients], given)
    for name, tensor in () if loss else _named_tensors(models):
        if (penalty := tensors.get(_PENALTY + name)) is not None and tensor.requires_grad:
            shards.local_part(tensor)[0].backward(penalty.to(tensor.device, tensor.dtype))
    return outputs


def kept_step_in(folder: Path, step: int | None, rank: int) -> Path:
    """Returns the step's file. By default it is the first with a NaN, or else the first."""
    pattern = file_of(Path(), "step_*.safetensors", rank).name.replace("*", "[0-9]" * 6 + "*")
    paths = [p for p in sorted((folder / KEPT_STEPS).glob(pattern)) if rank or len(p.suffixes) == 1]
    steps = {int(path.name.partition(".")[0].removeprefix("step_")): path for path in paths}
    if not steps:
        raise InputError(f"{folder} has no kept step. Train with watch(keep_failing_steps=True).")
    if step is not None and step not in steps:
        raise InputError(f"{folder} has not kept step {step}. Choose from {sorted(steps)}.")
    if step is not None:
        return steps[step]
    return next((p for p in paths if _details(p).get("event") == "nonfinite"), paths[0])


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot read {path} ({summarize(error)}). Name a kept step.") from error


def _details(path: Path) -> dict[str, str]:
    with _opened(path) as file:
        details = file.metadata() or {}
    if details.get("kind") != _KIND:
        raise InputError(
            f"{path} is no kept step. Name a log folder, or a file in its {KEPT_STEPS}."
        )
    if details.get("format") != str(FORMAT):
        raise strict_json.other_format(path, details.get("format"), FORMAT)
    return details


def _read(path: Path) -> tuple[dict[str, Tensor], list[dict[str, Any]]]:
    calls = json.loads(_details(path)["calls"])
    with _opened(path) as file:
        return {key: file.get_tensor(key) for key in file.keys()}, calls  # noqa: SIM118


def _decoded(data: Any, tensors: Mapping[str, Tensor], module: nn.Module) -> Any:
    if isinstance(data, list):
        return [_decoded(item, tensors, module) for item in data]
    if not isinstance(data, dict):
        return data
    if "missing" in data:
        raise InputError(f"The step cannot run again: its {data['missing']} could not be kept.")
    if "tensor" in data:
        tensor = tensors[data["tensor"]].to(
            "cpu" if data["is_cpu"] else _device_of(module), copy=True
        )
        return tensor.requires_grad_(data["requires_grad"])
    items = _decoded(data.get("tuple", data.get("dict")), tensors, module)
    return tuple(items) if "tuple" in data else dict(items)


@contextlib.contextmanager
def _as_it_was(
    module: nn.Module, call: Mapping[str, Any], state: Mapping[str, Any]
) -> Iterator[None]:
    device, dtype = _device_of(module), (call["autocast"] or "").removeprefix("torch.")
    own = _random_state(device)
    for name, each in module.named_modules():
        each.training = name not in call["evaluating"]
    _set_random_state(state, device)
    cast = torch.autocast(device.type, getattr(torch, dtype, None), enabled=bool(dtype))
    try:
        with torch.set_grad_enabled(call["has_gradients"]), cast:
            yield
    finally:
        _set_random_state(own, device)


def _random_state(device: torch.device) -> dict[str, Any]:
    name, keys, *rest = np.random.get_state()
    version, numbers, gauss = random.getstate()
    state = {
        "cpu": torch.get_rng_state(),
        "python": [version, torch.tensor(numbers, device="cpu"), gauss],
        "numpy": [name, torch.from_numpy(np.int64(keys)), *rest],
    }
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def _set_random_state(state: Mapping[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["cpu"])
    version, numbers, gauss = state["python"]
    random.setstate((version, tuple(numbers.tolist()), gauss))
    name, keys, *rest = state["numpy"]
    np.random.set_state((name, keys.tolist(), *rest))
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


def _named_tensors(models: Sequence[nn.Module]) -> Iterator[tuple[str, Tensor]]:
    for number, model in enumerate(models):
        for path, tensor in (*model.named_parameters(), *model.named_buffers()):
            if not nn.parameter.is_lazy(tensor):
                name = ".".join(filter(None, plain_path(model, path)))
                yield f"{number}/{name}" if number else name, tensor


def _state_of(models: Sequence[nn.Module]) -> Iterator[tuple[str, Tensor]]:
    return ((name, shards.local_part(x)[0].detach()) for name, x in _named_tensors(models))


def _device_of(module: nn.Module) -> torch.device:
    return next((parameter.device for parameter in module.parameters()), torch.device("cpu"))


def _host_copy(tensor: Tensor) -> Tensor:
    local = shards.local_part(tensor.detach())[0]
    return local.to("cpu", memory_format=torch.contiguous_format, copy=True)
