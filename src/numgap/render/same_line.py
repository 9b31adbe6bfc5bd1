"""Gathers the findings of one source line, which a model's layers may run many times."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from numgap.results.comparison import Finding


@dataclass
class LineFindings:
    number: int
    """The first one's place among all findings, from 1, as `repro --finding` takes it."""
    first: Finding
    later: list[Finding] = field(default_factory=list)

    @property
    def share(self) -> float:
        return sum(finding.share for finding in (self.first, *self.later))

    @property
    def is_loop(self) -> bool:
        """Whether the line comes several times, and in one module only."""
        return bool(self.later) and all(each.module == self.first.module for each in self.later)

    @property
    def layers(self) -> int:
        """Counts the numbered blocks that the sites lie in, or else their modules."""
        modules = {each.module for each in (self.first, *self.later)}
        modules |= {each.module for each in self.first.repeats}
        blocks = {tuple(filter(str.isdecimal, module.split("."))) for module in modules} - {()}
        return len(blocks) or len(modules)


def by_line(findings: Sequence[Finding]) -> list[LineFindings]:
    """Losses of precision in different modules stay apart, since each has its own repair."""
    lines: dict[object, LineFindings] = {}
    for number, finding in enumerate(findings, start=1):
        key: object = number
        # Against a second implementation, the analysis has merged what is one mistake.
        if finding.lines and finding.other is None:
            kind = finding.cause, finding.fault, finding.stage, finding.direction
            module = None if finding.is_urgent else finding.module
            key = finding.lines[0], module, *kind, *finding.ops
        if key in lines:
            lines[key].later.append(finding)
        else:
            lines[key] = LineFindings(number, finding)
    return list(lines.values())
