"""Makes further samples where the given ones could not show a fault."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import _pytree as pytree

from numgap.analysis.detect.export_faults import agree
from numgap.errors import InputError
from numgap.frontend.export.dynamic_shapes import DynamicSizes, Sizes
from numgap.frontend.export.exporter import unflatten
from numgap.ir.inputs import Inputs
from numgap.numerics.metrics import all_finite, identical
from numgap.pipeline.export.check import CallOutputs, ExportCheck, ties
from numgap.pipeline.samples.values import (
    ATTEMPTS,
    constant_inputs,
    different_from,
    random_like,
    shuffled,
)

RunFloat = Callable[[list[Inputs]], list[CallOutputs]]
"""Feeds calls to the float model from its first state. Raises InputError if it fails."""

_MOST_SAMPLES = _MOST_CALLS = 8
# The values that one operator may give, and all together, in a sample that nobody asked for.
_MOST_IN_A_TENSOR, _MOST_IN_A_CALL = 2**27, 2**29
_MOST_IN_A_FURTHER_CALL = 2**26
_CONSTANT = "The inputs are constant, which hides most errors"


@dataclass
class GeneratedSamples:
    """Samples that run after the given ones, and calibrate nothing."""

    inputs: list[Inputs] = field(default_factory=list)
    descriptions: list[str] = field(default_factory=list)
    counted: int = 0
    """How many of the first count in the figures. The others count only if they fail the run."""
    unchecked: list[str] = field(default_factory=list)

    def add(self, inputs: Inputs, description: str) -> None:
        self.inputs.append(inputs)
        self.descriptions.append(description)

    def add_values(self, given: list[Inputs], run: RunFloat, *, varies_masks: bool) -> None:
        """Adds random values for inputs that are one number throughout, such as `torch.zeros`."""
        leaves, nesting = pytree.tree_flatten(tuple(given[0].untied()))
        constant, is_blank = constant_inputs(given)
        if not (is_blank or varies_masks):
            constant = [index for index in constant if leaves[index].is_floating_point()]
        for attempt in range(ATTEMPTS) if constant else ():
            random, varied = torch.Generator().manual_seed(0), list(leaves)
            for index in constant:
                is_tokens = is_blank and index == constant[0]
                varied[index] = random_like(leaves[index], attempt, is_tokens, random)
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
        """Marks constant inputs as unchecked, for a target that can run no further sample."""
        if constant_inputs(given)[1]:
            self.unchecked.append(f"{_CONSTANT}. Give real inputs in samples().")

    def add_calls(self, given: list[Inputs], run: RunFloat) -> None:
        """Adds calls to a stateful model's one sample, until the state shows."""
        earlier = [*given, *self.inputs]
        # The mean of equal calls, or attention over them, would hide the state.
        turns = [shuffled(earlier[self.counted]), earlier[self.counted]]
        for further in (turns * _MOST_CALLS)[: _MOST_CALLS - 1], turns[:1], turns[1:]:
            try:
                calls = run([*earlier, *further])[len(earlier) :]
                fresh = [run([inputs])[0] for inputs in further[:2]]
            except InputError:
                continue
            shown = (n for n, outputs in enumerate(calls) if not agree(fresh[n % 2], outputs))
            for inputs in further[: next(shown, -1) + 1]:
                self.add(inputs, "a further call, since the model has state")
            return

    def add_untied(self, check: ExportCheck) -> None:
        """Adds different values for inputs that are one tensor in the example."""
        for first, later in ties(check.example.flat):
            if all(identical(s.flat[first], s.flat[later]) for s in check.samples):
                flat = list(self._base(check))
                flat[later] = different_from(flat[first])
                if check.is_wrong_on(inputs := unflatten(check.programs.exported, flat)):
                    self.add(
                        inputs, "separate values for inputs that are one tensor in the example"
                    )
                    return

    def add_other_size(self, check: ExportCheck, declared: Any, run: RunFloat) -> None:
        """Adds another size for dynamic dimensions that are the same in all samples."""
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
            else:
                self._add_further(check, dynamic, sizes)

    def _add_further(self, check: ExportCheck, dynamic: DynamicSizes, nearest: Sizes) -> None:
        """The other side of a branch may differ only further on, or have branches of its own."""
        limit = max(_MOST_IN_A_FURTHER_CALL, 2 * sum(dynamic.elements(dynamic.given)))
        for sizes in dynamic.beyond(nearest):
            if sum(dynamic.elements(sizes)) > limit:
                continue
            inputs = unflatten(check.programs.exported, dynamic.resized(sizes))
            if check.is_wrong_on(inputs):
                self.add(inputs, dynamic.described(sizes))
                return

    def give_up(self, problem: str, failure: str) -> None:
        """Drops the generated samples, which cannot be run though the given ones can."""
        self.unchecked.append(
            f"{problem} numgap's own samples, with {'; '.join(self.descriptions)}. "
            f"If the model never gets such inputs, give real ones in samples(). {failure}"
        )
        self.inputs, self.descriptions, self.counted = [], [], 0

    def notes(self, first: int, count: int) -> Iterator[str]:
        """`first` is the number of the first generated sample, and `count` are in the result."""
        for number, description in enumerate(self.descriptions[:count], start=first):
            yield f"numgap added sample {number}, with {description}."
        if rest := self.descriptions[count:]:
            tried = "; ".join(dict.fromkeys(rest))
            yield f"numgap also tried {tried}. That showed no further fault."

    def _base(self, check: ExportCheck) -> Sequence[Any]:
        if self.counted:
            return check.sample(0, self.inputs[0]).flat
        return next((s.flat for s in check.samples if not s.broken), check.example.flat)


def _is_valid(earlier: list[Inputs], inputs: Inputs, run: RunFloat) -> bool:
    """Whether the model takes these inputs, and gives no more NaN than on its first sample."""
    try:
        calls = run([*earlier, inputs])
    except InputError:
        return False
    first, last = (
        all(all_finite(t) or not t.isnan().any() for t in outputs)
        for outputs in (calls[0], calls[-1])
    )
    return last or not first
