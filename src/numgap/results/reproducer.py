"""The result of minifying a fault."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from numgap.results.base import Document, Printed
from numgap.results.comparison import Finding
from numgap.results.verdict import Verdict

FORMAT = 1
SCRIPT, ISSUE, VALUES = "repro.py", "issue.md", "values.safetensors"

Status = Literal["reproduced", "not_run", "not_found", "no_fault"]


@dataclass(frozen=True)
class Kept:
    """A tensor of the script that has the user's own values, since random ones hid the fault."""

    name: str
    """Its name in the script, or its text if it is a number."""
    kind: Literal["input", "parameter", "buffer", "state", "number"]
    values: int
    in_file: bool
    """They are in the safetensors file, and not in the script's text."""


@dataclass(frozen=True)
class ScriptTolerance:
    rtol: float
    atol: float
    noise: float
    """How far a correct run was from the expected result, as a fraction of this tolerance."""
    basis: str
    """How the noise was found."""


@dataclass
class Reproducer(Document, Printed):
    format: int
    model: str
    target: str
    verdict: Verdict
    """The whole model's verdict."""
    status: Status
    versions: dict[str, str]
    faults: int = 0
    """How many faults the model has."""
    number: int | None = None
    """The finding's number, as `compare` shows it."""
    finding: Finding | None = None
    reason: str = ""
    """Why there is no script, or why it was not run."""
    operators: list[str] = field(default_factory=list)
    needs: list[str] = field(default_factory=list)
    """What the fault depends on, beside the operators."""
    kept: list[Kept] = field(default_factory=list)
    carried: list[str] = field(default_factory=list)
    """The user's own functions and classes whose source text is in the script."""
    tolerance: ScriptTolerance | None = None
    module: str = ""
    """The source text of the minified model."""
    script: str = ""
    issue: str = ""
    output: str = ""
    """What the script reported in a fresh process."""
    tries: int = 0
    files: list[str] = field(default_factory=list)
    """What was written to `out`."""
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"<Reproducer on {self.target}: {self.status}, {len(self.operators)} operators>"
