"""Makes further samples where the given ones could not show a fault."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from numgap.analysis.export_stage import agree
from numgap.errors import InputError
from numgap.graph.dynamic_sizes import DynamicSizes
from numgap.graph.export import unflatten
from numgap.numerics.metrics import all_finite, identical
from numgap.pipeline.export_check import ExportCheck, Outputs, ties
from numgap.results.inputs import Inputs

Run = Callable[[list[Inputs]], list[Outputs]]
"""Feeds calls to the float model from its first state. Raises InputError if it fails."""

_MOST_SAMPLES = 8
# The values that one operator may give, and all together, in a sample that nobody asked for.
_MOST_IN_A_TENSOR, _MOST_IN_A_CALL = 2**27, 2**29
_HIGHEST_INDICES = (100, 10, 2)
_CONSTANT = "The inputs are constant, which hides most errors"


@dataclass
class OwnSamples:
    """They are run after the given samples, and calibrate nothing."""

    inputs: list[Inputs] = field(default_factory=list)
    descriptions: list[str] = field(default_factory=list)
    counted: int = 0
    """So many of the first count in the figures. The others do only if they show a fault."""
    unchecked: list[str] = field(default_factory=list)

    def add(self, inputs: Inputs, description: str) -> None:
        self.inputs.append(inputs)
        self.descriptions.append(description)

    def add_values(self, given: list[Inputs], run: Run, *, varies_masks: bool) -> None:
        """Random values for inputs that are one number throughout, such as `torch.zeros(...)`."""
        leaves, nesting = pytree.tree_flatten(tuple(given[0].untied()))
        constant, is_blank = _constant_inputs(given)
        if not (is_blank or varies_masks):
            constant = [index for index in constant if leaves[index].is_floating_point()]
        for attempt in range(len(_HIGHEST_INDICES)) if constant else ():
            random, varied = torch.Generator().manual_seed(0), list(leaves)
            for index in constant:
                is_tokens = is_blank and index == constant[0]
                varied[index] = _random_like(leaves[index], attempt, is_tokens, random)
            inputs = Inputs(*pytree.tree_unflatten(varied, nesting))
            is_varied = not all(identical(varied[index], leaves[index]) for index in constant)
            if is_varied and _is_valid(given, inputs, run):
                self.add(inputs, "random values for the constant inputs")
                self.counted += is_blank
                return
        if is_blank:
            self.unchecked.append(
                f"{_CONSTANT}, and the model takes no random ones. Give real inputs in samples()."
            )

    def require_varied(self, given: list[Inputs]) -> None:
        """For a target that can run no further sample."""
        if _constant_inputs(given)[1]:
            self.unchecked.append(f"{_CONSTANT}. Give real inputs in samples().")

    def add_second_call(self, given: list[Inputs], run: Run) -> None:
        """State shows only from the second call on."""
        if len(given) == 1 and not self.inputs:
            try:
                first, second = run(given * 2)
            except InputError:
                return
            if not agree(first, second):
                self.add(given[0], "a second call, since the model has state")

    def add_untied(self, check: ExportCheck) -> None:
        """Different values for inputs that are one tensor in the example."""
        flat = list(self._base(check))
        pairs = [
            (first, later)
            for first, later in ties(check.example.flat)
            if all(identical(s.flat[first], s.flat[later]) for s in check.samples)
        ]
        for _, later in pairs:
            flat[later] = flat[later].flatten().roll(later).reshape(flat[later].shape)
        inputs = unflatten(check.programs.exported, flat)
        if pairs and check.is_wrong_on(inputs):
            self.add(inputs, "separate values for inputs that are one tensor in the example")

    def add_other_size(self, check: ExportCheck, declared: Any, run: Run) -> None:
        """For dynamic sizes that are the same in all samples."""
        exported = check.programs.exported
        dynamic = DynamicSizes(exported, self._base(check), declared)
        sizes = dynamic.other([dynamic.sizes_of(sample.flat) for sample in check.samples])
        inputs = unflatten(exported, dynamic.resized(sizes))
        given = [sample.inputs for sample in check.samples]
        if sizes != dynamic.given and _is_valid([*given, *self.inputs], inputs, run):
            self.add(inputs, dynamic.described(sizes))

    def add_branches(self, check: ExportCheck, declared: Any) -> None:
        """Try each branch on a size that no sample takes, and keep those that export got wrong."""
        exported = check.programs.exported
        dynamic = DynamicSizes(exported, self._base(check), declared)
        taken = [dynamic.sizes_of(sample.flat) for sample in check.samples]
        for sizes, line in dynamic.untaken_branches(taken):
            if sizes in taken or len(self.inputs) >= _MOST_SAMPLES:
                continue
            taken.append(sizes)
            counts = dynamic.elements(sizes)
            is_larger = sum(counts) > 2 * sum(dynamic.elements(dynamic.given))
            is_huge = is_larger and max(counts) > _MOST_IN_A_TENSOR
            inputs = None if is_huge else unflatten(exported, dynamic.resized(sizes))
            if inputs is None or (is_larger and sum(counts) > _MOST_IN_A_CALL):
                if line is not None and (inputs is None or check.model_takes(inputs)):
                    self.unchecked.append(
                        f"{line.file}:{line.line} may go another way with "
                        f"{dynamic.described(sizes)}, which is too large to try unasked. Give such "
                        "a sample, or a max for that size in dynamic_shapes()."
                    )
            elif check.is_wrong_on(inputs):
                self.add(inputs, dynamic.described(sizes))

    def give_up(self, failure: str) -> None:
        """The target runs the given samples, and fails once these follow."""
        self.unchecked.append(
            f"The target fails on numgap's own samples, with {'; '.join(self.descriptions)}. "
            f"If the model never gets such inputs, give real ones in samples(). {failure}"
        )
        self.inputs, self.descriptions, self.counted = [], [], 0

    def notes(self, first: int, count: int) -> Iterator[str]:
        """`first` is the number of the first own sample, and `count` of them are in the result."""
        for number, description in enumerate(self.descriptions[:count], start=first):
            yield f"numgap added sample {number}, with {description}."
        if rest := self.descriptions[count:]:
            yield f"numgap also tried {'; '.join(rest)}. That showed no further fault."

    def _base(self, check: ExportCheck) -> Sequence[Any]:
        if self.counted:
            return check.sample(0, self.inputs[0]).flat
        return next((s.flat for s in check.samples if not s.broken), check.example.flat)


def _constant_inputs(given: list[Inputs]) -> tuple[list[int], bool]:
    """Their positions, and whether so little else varies that the figures would mean nothing."""
    columns = zip(*(pytree.tree_leaves(tuple(sample)) for sample in given), strict=False)
    constant, fixed, varying = [], 0, []
    for index, column in enumerate(columns):
        if not all(isinstance(t, Tensor) and t.layout is torch.strided for t in column):
            continue
        first = column[0].flatten()[:1]
        is_constant = column[0].numel() > 1 and all((t == first).all() for t in column)
        if is_constant:
            constant.append(index)
            fixed += column[0].numel()
        elif column[0].numel():
            varying.append(column[0])
    varies_enough = any(t.is_floating_point() and t.numel() > 1 for t in varying) or any(
        t.numel() * len(constant) >= fixed for t in varying
    )
    return constant, bool(constant) and not varies_enough


def _random_like(tensor: Tensor, attempt: int, is_tokens: bool, random: torch.Generator) -> Tensor:
    """Each attempt keeps to a narrower range, since the model's own is not known."""
    shape = tensor.shape
    if tensor.is_floating_point() or tensor.is_complex():
        draw = torch.rand if attempt else torch.randn
        values = draw(shape, generator=random)
        values = tensor.cpu() * (1 + values / 10) if attempt > 1 else values
    elif (value := int(tensor.flatten()[0])) > 1:
        # Such as lengths, for which the given one is likely the largest.
        values = torch.randint(value // 2, value + 1, shape, generator=random)
    elif is_tokens:
        highest = 2 if tensor.dtype is torch.bool else _HIGHEST_INDICES[attempt]
        values = torch.randint(highest, shape, generator=random)
    else:
        # As a mask or a segment id has it: the end of each row takes the other value.
        is_end = torch.arange(shape[-1]) >= shape[-1] - shape[-1] // 3
        values = torch.where(is_end, int(not value), value).expand(shape)
    return torch.empty_like(tensor).copy_(values)


def _is_valid(earlier: list[Inputs], inputs: Inputs, run: Run) -> bool:
    """The model takes these inputs, and gives no more NaN than on its first sample."""
    try:
        calls = run([*earlier, inputs])
    except InputError:
        return False
    first, last = (
        all(all_finite(t) or not t.isnan().any() for t in outputs)
        for outputs in (calls[0], calls[-1])
    )
    return last or not first
