"""Picks the rows on which two runs must agree, and says what the others show.

A micro-batch's gradient depends on how the batch was split and on the loss scale, so it counts only
where those are the same. The optimizer's rows explain a parting, and are none themselves: the
weights show any difference that matters.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from numgap.results.training.log_diff import Difference
from numgap.results.training.rows import (
    BACKWARD,
    GRAD,
    LOSS,
    LOSS_SCALE,
    RATE,
    STATES,
    UPDATE,
    Row,
    role_of,
)

RowPair = tuple[Row, Row]

_PER_PASS = ("gradient", "dgrad", "wgrad")
_OF_OPTIMIZER = (RATE, UPDATE, *STATES)


class SetAside:
    def __init__(self, rtol: float) -> None:
        self._rtol = rtol
        self._splits: tuple[str, str] | None = None
        self._were_split_alike = True
        self._differences: dict[str, RowPair] = {}
        """The first of each kind, before the runs parted."""
        self.first_inexact: Difference | None = None

    def comparable(
        self, pairs: list[RowPair], rows: Sequence[Row], others: Sequence[Row], *, has_parted: bool
    ) -> list[RowPair]:
        """Takes one step's pairs, and all its rows in each log."""
        splits = _split(rows), _split(others)
        # An idle step does not say how it was split.
        if all(splits):
            self._were_split_alike = splits[0] == splits[1]
            self._splits = self._splits or (None if self._were_split_alike else splits)
        aside = {BACKWARD, LOSS_SCALE, *_OF_OPTIMIZER}
        aside |= set() if self._were_split_alike else {LOSS, *_PER_PASS}
        for row, other in () if has_parted else pairs:
            if (role := role_of(row.tensor)) in (LOSS, RATE, UPDATE) and role in aside:
                self._note(role, row, other)
        return [pair for pair in pairs if role_of(pair[0].tensor) not in aside]

    def causes(self, parting: Difference | None) -> Iterator[str]:
        is_weights = parting and role_of(parting.tensor) not in (GRAD, *_PER_PASS)
        pair = self._differences.get(RATE) or self._differences.get(UPDATE)
        if parting and is_weights and pair and pair[0].step < parting.step:
            yield _sentence(*pair)

    def notes(self, parting: Difference | None) -> Iterator[str]:
        if self._splits:
            yield (
                f"One run has {self._splits[0]} in a step, and the other {self._splits[1]}. So the "
                "gradients of single passes were not compared, but their sums in `.grad` were."
            )
        if pair := self._differences.get(LOSS):
            yield _sentence(*pair)
        if parting is None and (pair := self._differences.get(RATE)):
            yield f"{_sentence(*pair)} Nothing else that was logged shows it yet."

    def _note(self, role: str, row: Row, other: Row) -> None:
        if float(row.value).hex() == float(other.value).hex():
            return
        gap = abs(row.value - other.value) / (max(abs(row.value), abs(other.value)) or 1)
        place = row.step, row.layer, row.tensor, row.stat, row.rank
        self.first_inexact = self.first_inexact or Difference(*place, row.value, other.value, gap)
        # Adam makes a whole update of a gradient that is mere rounding, as some biases' are.
        is_telling = role != UPDATE or (row.tensor == UPDATE and not gap <= 10 * self._rtol)
        if is_telling and not gap <= (0 if role == RATE else self._rtol):
            self._differences.setdefault(role, (row, other))


def _split(rows: Sequence[Row]) -> str:
    values = {(row.tensor, row.stat): row.value for row in rows if not row.layer}
    if (passes := values.get((BACKWARD, "passes"))) is None:
        return ""
    replicas, scale = values.get((BACKWARD, "replicas"), 1), values.get((LOSS_SCALE, "value"))
    return (
        f"{passes:g} backward pass{'es' * (passes != 1)}"
        + f" on each of {replicas:g} replicas" * (replicas != 1)
        + (f" with the loss scale {scale:g}" if scale else "")
    )


def _sentence(row: Row, other: Row) -> str:
    names = {RATE: "learning rate", LOSS: "loss", UPDATE: f"update of {row.layer or 'the model'}"}
    what = names[role_of(row.tensor)]
    return f"The {what} differed at step {row.step}: {row.value:.4g} against {other.value:.4g}."
