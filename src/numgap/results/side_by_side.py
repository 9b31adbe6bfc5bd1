"""One model's results on several targets."""

from __future__ import annotations

from dataclasses import dataclass

from numgap.errors import InputError
from numgap.results.base import Displayed, Document
from numgap.results.comparison import Comparison
from numgap.results.verdict import exit_status

FORMAT = 1


@dataclass
class Failure:
    """A target that gave no result."""

    target: str
    message: str
    stage: str | None
    status: int
    """What the command would exit with for this target alone."""


@dataclass
class SideBySide(Document, Displayed):
    format: int
    model: str
    comparisons: list[Comparison]
    failures: list[Failure]

    def __repr__(self) -> str:
        verdicts = [f"{result.target}: {result.verdict}" for result in self.comparisons]
        verdicts += [f"{failure.target}: failed" for failure in self.failures]
        return f"<SideBySide {', '.join(verdicts)}>"

    def __getitem__(self, target: str) -> Comparison:
        for result in self.comparisons:
            if result.target == target:
                return result
        for failure in self.failures:
            if failure.target == target:
                raise InputError(f"The target {target} gave no result. {failure.message}")
        names = ", ".join(result.target for result in self.comparisons)
        raise InputError(f"There is no result for {target!r}. Choose from: {names}.")

    def passes(self, min_snr: float | None = None) -> bool:
        """Returns whether every target ran, and every comparison passes."""
        return exit_status(self.comparisons, min_snr, self.failures) == 0
