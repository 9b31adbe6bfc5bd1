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
# These stay the same when a tensor that does not depend on the batch comes once in each pass.
_FREE_OF_COUNT = ("min", "max", "mean", "cur_amax", "rms")


class SetAside:
    def __init__(self, rtol: float) -> None:
        self._rtol = rtol
        self._splits: tuple[str, str] | None = None
        self._passes = ["", ""]
        """Each run's latest, since an idle step has them only where they change."""
        self._differences: dict[str, RowPair] = {}
        """The first of each kind, before the runs parted."""
        self.first_inexact: Difference | None = None

    def comparable(
        self, pairs: list[RowPair], rows: Sequence[Row], others: Sequence[Row], *, has_parted: bool
    ) -> list[RowPair]:
        """Takes one step's pairs, and all its rows in each log."""
        self._passes = [
            _passes(own) or last for own, last in zip((rows, others), self._passes, strict=True)
        ]
        splits = self._passes[0] + _scale(rows), self._passes[1] + _scale(others)
        are_alike = splits[0] == splits[1] or not all(self._passes)
        self._splits = self._splits or (None if are_alike else splits)
        aside = {BACKWARD, LOSS_SCALE, *_OF_OPTIMIZER}
        aside |= set() if are_alike else {LOSS, *_PER_PASS}
        for row, other in () if has_parted else pairs:
            if (role := role_of(row.tensor)) in (LOSS, RATE, UPDATE) and role in aside:
                self._note(role, row, other)
        kept = [pair for pair in pairs if role_of(pair[0].tensor) not in aside]
        return kept if are_alike else _without_counted(kept)

    def optimizer_before(self, parting: Difference) -> str:
        """Returns a sentence if the learning rate or an update differed before the runs parted."""
        pairs = filter(None, map(self._differences.get, (RATE, UPDATE)))
        return next((_sentence(*pair) for pair in pairs if pair[0].step < parting.step), "")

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


def _passes(rows: Sequence[Row]) -> str:
    values = {row.stat: row.value for row in rows if (row.layer, row.tensor) == ("", BACKWARD)}
    if (passes := values.get("passes")) is None:
        return ""
    replicas = values.get("replicas", 1)
    return f"{passes:g} backward pass{'es' * (passes != 1)}" + (
        f" on each of {replicas:g} replicas" * (replicas != 1)
    )


def _scale(rows: Sequence[Row]) -> str:
    scales = (row.value for row in rows if (row.layer, row.tensor) == ("", LOSS_SCALE))
    return next((f" with the loss scale {scale:g}" for scale in scales), "")


def _without_counted(pairs: list[RowPair]) -> list[RowPair]:
    """Leaves out a forward tensor's norms and `std`, where it has other statistics."""
    judged = {
        (row.layer, row.tensor)
        for row, _ in pairs
        if row.stat in _FREE_OF_COUNT and role_of(row.tensor) in ("activation", "output")
    }
    return [
        (row, other)
        for row, other in pairs
        if row.stat in _FREE_OF_COUNT or (row.layer, row.tensor) not in judged
    ]


def _sentence(row: Row, other: Row) -> str:
    names = {RATE: "learning rate", LOSS: "loss", UPDATE: f"update of {row.layer or 'the model'}"}
    what = names[role_of(row.tensor)]
    return f"The {what} differed at step {row.step}: {row.value:.4g} against {other.value:.4g}."
