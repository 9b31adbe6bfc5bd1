"""Measures the damage to the task: other classes, other tokens or rotated embeddings."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from numgap.analysis.padding import is_padded
from numgap.errors import InputError
from numgap.numerics.closeness import comparable
from numgap.results.workload import Disagreement, ScoredCall, Task, TaskDamage


@dataclass
class TaskSums:
    predictions: int = 0
    agreeing: int = 0
    loss: float = 0.0
    """The sum of the KL divergences, or of the cosines' distances from 1."""
    worst_loss: float = 0.0
    first_difference: Disagreement | None = None
    calls: list[ScoredCall] = field(default_factory=list)

    @classmethod
    def of(
        cls, task: Task, reference: Tensor, target: Tensor, mask: Tensor | None, at: tuple[int, int]
    ) -> TaskSums:
        """`at` is the call's sample and step."""
        right = _rows(task, reference, mask)
        if reference.shape != target.shape:
            return cls(
                len(right), 0, math.nan, math.nan, None, [ScoredCall(*at, len(right), 0, math.nan)]
            )
        each = losses(task, reference, target, mask)
        sums = cls(len(right), 0, each.sum().item(), each.max().item() if len(each) else 0.0)
        if task != "embed":
            seen = _rows(task, target, mask)
            chosen = right.argmax(-1), seen.argmax(-1)
            agrees = (chosen[0] == chosen[1]) & (seen.isnan() == right.isnan()).all(-1)
            sums.agreeing = int(agrees.sum())
            for row in (~agrees).nonzero()[:1]:
                sums.first_difference = Disagreement(at[1], at[0], *(int(c[row]) for c in chosen))
        sums.calls = [ScoredCall(*at, sums.predictions, sums.agreeing, sums.loss)]
        return sums

    def __add__(self, other: TaskSums) -> TaskSums:
        return TaskSums(
            self.predictions + other.predictions,
            self.agreeing + other.agreeing,
            self.loss + other.loss,
            min(self.worst_loss, other.worst_loss, key=lambda loss: comparable(-loss)),
            min(filter(None, (self.first_difference, other.first_difference)), default=None),
            self.calls + other.calls,
        )

    def damage(self, task: Task) -> TaskDamage:
        count = self.predictions or math.nan
        if task == "embed":
            cosines = {"cosine": 1 - self.loss / count, "worst_cosine": 1 - self.worst_loss}
            return TaskDamage(task, self.predictions, first_difference=None, **cosines)
        figures = self.agreeing / count, self.loss / count
        return TaskDamage(task, self.predictions, *figures, self.first_difference)


def losses(task: Task, reference: Tensor, target: Tensor, mask: Tensor | None) -> Tensor:
    """Returns the differentiable loss of each prediction in the model's first output."""
    right, seen = (_rows(task, output, mask).double() for output in (reference, target))
    if task == "embed":
        cosines = torch.cosine_similarity(right, seen, -1, eps=1e-300)
        return (1 - cosines).where(right.any(-1) | seen.any(-1), 0)
    expected, given = right.log_softmax(-1), seen.log_softmax(-1)
    # A class that the model rules out, with minus infinity, has no weight.
    gaps = (expected - given).masked_fill(expected.isneginf(), 0)
    return (expected.exp() * gaps).sum(-1).clamp(min=0)


def _rows(task: Task, output: Tensor, mask: Tensor | None) -> Tensor:
    if not output.is_floating_point() or not output.dim() or output.shape[-1] < 2:
        raise InputError(
            f"The task {task} reads {'vectors' if task == 'embed' else 'logits'} in the last "
            f"dimension of the first output, which is {output.dtype} of the shape "
            f"{list(output.shape)}. Give --task none, or return them first."
        )
    if mask is not None and is_padded(output, mask):
        if task == "classify":
            return output[mask].reshape(-1, output.shape[-1])
        kept = [row[own] for row, own in zip(output, mask, strict=True) if own.any()]
        rows = [row.mean(0) if task == "embed" else row[-1] for row in kept]
        return torch.stack(rows).flatten(1) if rows else output.flatten(2)[:0, 0]
    if task == "embed" and output.dim() > 2:
        return output.mean(1) if output.dim() == 3 else output.flatten(1)
    last = output[:, -1] if task == "generate" and output.dim() == 3 else output
    return last.reshape(-1, output.shape[-1])
