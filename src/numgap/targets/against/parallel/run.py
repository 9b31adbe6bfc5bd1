"""Runs a parallel model on all its ranks, and gives each of them a trace of whole tensors."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from numgap.errors import InputError
from numgap.frontend.backward.draws import SharedDraws
from numgap.frontend.backward.step import GradientPass, gradient_of, loss_of, propagate
from numgap.frontend.eager.runner import uncompiled
from numgap.frontend.export.exporter import buffers_restored
from numgap.ir.containers import opened
from numgap.ir.graph import as_output
from numgap.ir.inputs import Inputs, flat_inputs
from numgap.ir.raw_trace import RawTrace, RawValue
from numgap.numerics.float_formats import LOW_PRECISION, format_name
from numgap.numerics.metrics import difference, rms
from numgap.targets.against.parallel.joining import Join, Shape, distinct, joins
from numgap.targets.against.parallel.module_outputs import ModuleOutput, recording
from numgap.targets.against.parallel.ranks import RankGroup
from numgap.targets.against.parallel.wrappers import (
    data_parallel_place,
    distributed_like,
    local_or_whole,
    plain_path,
    reshard,
)
from numgap.targets.base import TracedModel
from numgap.targets.eager.placing import failures_placed

_MOST_FORMS = 2
_ADVICE = "Each rank gets its rows of the model's inputs under DDP and FSDP, and else all of them."

RankTensors = list[dict[str, Tensor]]


class ParallelRun:
    """The model is run itself, since a parallel one cannot be copied."""

    def __init__(
        self, model: torch.nn.Module, ranks: RankGroup, traced: TracedModel, own_rows: int | None
    ) -> None:
        """`own_rows` is the batch size of the other side's own example, if it has one."""
        self._model, self._ranks, self._traced, self._own_rows = model, ranks, traced, own_rows
        self._rows: list[list[int]] = [list(range(ranks.count))]
        self._index, self._divides_inputs = 0, False

    def observe(
        self, samples: Sequence[Inputs], backward: GradientPass | None, has_own_loss: bool
    ) -> list[RawTrace]:
        with uncompiled():
            self._plan(samples[0])
            with buffers_restored(self._model):
                return [self._call(n, s, backward, has_own_loss) for n, s in enumerate(samples)]

    @contextlib.contextmanager
    def _step(self) -> Iterator[None]:
        with self._ranks.together(), failures_placed(f"on rank {self._ranks.rank}", _ADVICE):
            yield

    def _plan(self, sample: Inputs) -> None:
        """Finds out which ranks divide the batch, and whether the model does that itself."""
        ranks, size = self._ranks, batch_size(sample)
        with self._step():
            place = data_parallel_place(self._model)
        if place is None and size and self._own_rows and self._own_rows * ranks.count == size:
            place = ranks.rank, ranks.count
        index, count = place or (0, 1)
        with self._step(), buffers_restored(self._model), torch.no_grad():
            given = sample.copy()
            with torch.random.fork_rng(devices=[]):
                outputs = _tensors_of(self._model(*given.args, **given.kwargs))
            reshard(self._model)
        right = [y.shape[0] for y in self._reference(0).outputs[:1] if y.dim()]
        own = [y.shape[0] for y in outputs[:1] if y.dim()]
        takes_own_rows = bool(own and right) and own[0] * ranks.count == right[0] == size
        index, count = (ranks.rank, ranks.count) if takes_own_rows else (index, count)
        self._divides_inputs = count > 1 and not takes_own_rows
        indices = [int(each["index"]) for each in ranks.gathered({"index": torch.tensor(index)})]
        self._rows = [[r for r, at in enumerate(indices) if at == row] for row in range(count)]
        self._index = index

    def _reference(self, number: int) -> Any:
        flow = next(flow for flow in self._traced.flows if number in flow.numbers)
        return flow.calls[flow.numbers.index(number)]

    def _own_inputs(self, sample: Inputs) -> Inputs:
        size, count = batch_size(sample), len(self._rows)
        if not self._divides_inputs:
            return sample.copy()
        if not size or size % count:
            raise InputError(
                f"A batch of {size or 0} rows cannot be divided among {count} ranks. Give inputs "
                f"whose first dimension is the batch, and a multiple of {count}."
            )
        rows = slice(self._index * size // count, (self._index + 1) * size // count)
        return sample.map(lambda t: t[rows] if t.dim() and len(t) == size else t).copy()

    def _call(
        self, number: int, sample: Inputs, backward: GradientPass | None, has_own_loss: bool
    ) -> RawTrace:
        model, reference = self._model, self._reference(number)
        with contextlib.ExitStack() as stack:
            with self._step():
                given = self._own_inputs(sample)
                if backward is not None:
                    draws = backward.draws
                    column = self._rows[self._index].index(self._ranks.rank)
                    draws.part = self._index, len(self._rows), column
                    stack.enter_context(backward.opened(model, given))
                    if draws.shapes:
                        stack.enter_context(SharedDraws(draws))
                else:
                    stack.enter_context(torch.no_grad())
                recorded = stack.enter_context(recording(model))
                state = torch.get_rng_state()
                result = model(*given.args, **given.kwargs)
                if backward and not (backward.draws.shapes or state.equal(torch.get_rng_state())):
                    backward.draws.strays.append(())
                outputs = _tensors_of(result)
                sent = {str(at): local_or_whole(y) for at, y in enumerate(outputs)}
            parts = list(_by_name(self._ranks.gathered(sent), sent).values())
            shapes = {tuple(y.shape) for y in reference.outputs[: reference.nesting.num_leaves]}
            ways = [self._output_join(own, shapes) for own in parts]
            wholes = [_joined_output(way, own) for way, own in zip(ways, parts, strict=True)]
            with self._step():
                if backward is not None and has_own_loss:
                    propagate(*backward.roots(result, number))
                elif backward is not None:
                    starts = self._cotangents(backward, number, result, wholes)
                    self._propagate(outputs, zip(starts, ways, parts, strict=True))
                reshard(model)
                sent = _sent(recorded)
                named = self._leaves(backward, given)
                for at, (_, leaf) in enumerate(named):
                    sent[f"leaf {at}"] = local_or_whole(leaf)
                    sent[f"gradient of leaf {at}"] = local_or_whole(gradient_of(leaf))
        held = _by_name(self._ranks.gathered(sent), sent)
        values = list(_without_terms(self._values(recorded, held, reference.tracer)))
        raw = RawTrace(wholes, values, notes=[self._note(backward, has_own_loss)])
        for at, (name, _) in enumerate(named):
            raw.leaves += self._whole_leaf(name, held[f"leaf {at}"], held[f"gradient of leaf {at}"])
        frozen = {name for name, leaf in named if not leaf.requires_grad}
        for whole in raw.leaves:
            whole.stops_gradient = whole.name in frozen
        if any(hasattr(module, "_orig_mod") for module in model.modules()):
            raw.notes.append("Its compiled parts ran in eager mode.")
        return raw

    def _leaves(self, backward: GradientPass | None, given: Inputs) -> list[tuple[str, Tensor]]:
        if backward is None:
            return []
        named = [(plain_path(self._model, n), p) for n, p in self._model.named_parameters()]
        return named + [(f"input {at}", flat_inputs(given)[at]) for at in backward.inputs]

    def _output_join(self, parts: Sequence[Tensor], shapes: set[Shape]) -> Join:
        """An output that each rank has a term of is one that lacks its reduction."""
        ways = (join for join in joins(parts, self._rows, shapes) if not join.is_partial)
        return next(ways, Join(self._rows, 0 if parts[0].dim() and len(self._rows) > 1 else None))

    def _cotangents(
        self, backward: GradientPass, number: int, result: Any, wholes: list[Tensor]
    ) -> Sequence[Tensor | None]:
        """The model's loss is that of the whole batch, so it gets the joined outputs."""
        if backward.loss is None:
            with _disable_current_modes():
                return backward.cotangents(number, wholes)
        leaves, nesting = pytree.tree_flatten(result)
        given = [y.clone().requires_grad_(y.is_floating_point()) for y in wholes]
        # An object that holds tensors and is no pytree, such as a cache, stays as it is.
        places = {id(y): at for at, y in enumerate(pytree.tree_leaves(opened(result)))}
        joined = [given[places[id(y)]] if isinstance(y, Tensor) else y for y in leaves]
        loss_of(backward.loss, pytree.tree_unflatten(joined, nesting)).backward()
        return [y.grad for y in given]

    def _propagate(self, outputs: list[Tensor], starts: Any) -> None:
        """DDP and FSDP average, so each rank's loss counts as if its rows were the whole batch."""
        roots, gradients = [], []
        for output, (whole, join, parts) in zip(outputs, starts, strict=True):
            if whole is not None and output.requires_grad:
                factor = 1 if join.batch_dim is None else len(self._rows)
                own = join.own_part(whole, parts, self._ranks.rank) * factor
                roots.append(output)
                gradients.append(distributed_like(own, output))
        propagate(roots, gradients)

    def _values(
        self, recorded: Mapping[str, ModuleOutput], held: Mapping[str, list[Tensor]], tracer: Any
    ) -> Iterator[RawValue]:
        shapes: dict[str, set[Shape]] = defaultdict(set)
        for name, shape in tracer.shapes.items():
            op = tracer.ops[name]
            if not op.is_backward:
                shapes[op.operator.module].add(shape)
        every = set[Shape]().union(*shapes.values())
        for name, output in ((n, o) for n, o in recorded.items() if n in held):
            parts, gradients = held[name], held.get(f"gradient of {name}")
            ways = list(joins(parts, self._rows, shapes.get(output.module, ())))
            for join in itertools.islice(ways or joins(parts, self._rows, every), _MOST_FORMS):
                value = _raw(name, join.value(parts), module=output.module, source=output.source)
                value.first_term = join.replicas(parts)[0] if join.is_partial else None
                if gradients and (join.batch_dim is not None or len(self._rows) == 1):
                    _set_gradients(value, [g / len(self._rows) for g in join.replicas(gradients)])
                yield value

    def _whole_leaf(
        self, name: str, parts: list[Tensor], gradients: list[Tensor]
    ) -> list[RawValue]:
        """Returns one parameter for all ranks, or else each shard, to be found by its values."""
        module = name.rpartition(".")[0]
        if name.startswith("input "):
            join = Join(self._rows, 0 if self._divides_inputs else None)
            terms = [g / len(self._rows) for g in gradients]
            if len(self._rows) > 1 and not self._divides_inputs:
                terms = [torch.stack(terms).sum(0)] * len(terms)
            return [_set_gradients(_raw(name, join.value(parts)), join.replicas(terms))]
        like = dict(self._traced.model.named_parameters()).get(name)
        shapes = () if like is None or like.shape == parts[0].shape else {tuple(like.shape)}
        row = self._rows[0]
        for join in joins([parts[rank] for rank in row], [range(len(row))], shapes):
            replicas = [join.value([gradients[rank] for rank in own]) for own in self._rows]
            value = _raw(name, join.value([parts[rank] for rank in row]), module=module)
            assert like is not None and value.tensor is not None
            if value.tensor.float().allclose(like.detach().float(), rtol=0.01):
                return [_set_gradients(value, distinct(replicas))]
        holders: list[list[int]] = []
        for rank, part in enumerate(parts):
            same = next((own for own in holders if len(distinct([parts[own[0]], part])) == 1), None)
            holders += [[rank]] if same is None else []
            (same or []).append(rank)
        return [
            _set_gradients(
                _raw(name, parts[own[0]], module=module), distinct([gradients[r] for r in own])
            )
            for own in holders
        ]

    def _note(self, backward: GradientPass | None, has_own_loss: bool) -> str:
        text = f"The other side ran on {self._ranks.count} ranks"
        if len(self._rows) == 1:
            return f"{text}, each with the whole batch."
        text += f", which divided the batch in {len(self._rows)}."
        if backward is None:
            return text
        if has_own_loss:
            return f"{text} Each took the other side's loss of its own rows."
        return (
            f"{text} The loss is that of the whole batch, and their gradients should be averaged."
        )


def batch_size(sample: Inputs) -> int | None:
    return next((len(t) for t in flat_inputs(sample) if isinstance(t, Tensor) and t.dim()), None)


def _tensors_of(result: Any) -> list[Tensor]:
    return list(map(as_output, pytree.tree_leaves(opened(result))))


def _joined_output(join: Join, parts: list[Tensor]) -> Tensor:
    """A number that each part of the batch gives, such as its loss, is averaged."""
    if join.batch_dim is None and len(join.rows) > 1 and parts[0].is_floating_point():
        return torch.stack([parts[row[0]] for row in join.rows]).mean(0)
    return join.value(parts)


def _without_terms(values: Iterable[RawValue]) -> Iterator[RawValue]:
    """Drops a sum of the ranks' terms if the module around it returns that sum itself.

    What the reduction does to the gradient then counts for the layer that it belongs to.
    """
    ordered = list(values)
    for at, value in enumerate(ordered):
        later = ordered[at + 1 : at + 2 * _MOST_FORMS] if value.first_term is not None else []
        outer = (each.tensor for each in later if value.module.startswith(f"{each.module}."))
        if not any(_is_same_sum(value.tensor, tensor) for tensor in outer):
            yield value


def _is_same_sum(first: Any, second: Any) -> bool:
    rounding = 8 * torch.finfo(first.dtype).eps * rms(first)
    return first.shape == second.shape and rms(difference(first, second)) <= rounding


def _sent(recorded: Mapping[str, ModuleOutput]) -> dict[str, Tensor]:
    sent = {name: local_or_whole(output.tensor) for name, output in recorded.items()}
    for name, output in recorded.items():
        if output.gradient is not None:
            sent[f"gradient of {name}"] = local_or_whole(output.gradient)
    return sent


def _by_name(ranks: RankTensors, names: Mapping[str, Tensor]) -> dict[str, list[Tensor]]:
    """Returns each rank's part of the tensors that all of them have."""
    return {n: [own[n] for own in ranks] for n in names if all(n in own for own in ranks)}


def _raw(name: str, tensor: Tensor, **known: Any) -> RawValue:
    precision = format_name(tensor.dtype) if tensor.dtype in LOW_PRECISION else None
    # A module's inside is not seen, and may round at many steps.
    return RawValue(name, tensor, precision=precision, sums_widely=False, **known)


def _set_gradients(value: RawValue, replicas: list[Tensor]) -> RawValue:
    value.gradients = tuple(replicas)
    return value
