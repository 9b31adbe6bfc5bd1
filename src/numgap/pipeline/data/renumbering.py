"""Turns the numbers of calls, which the analysis uses, into those of the data's samples."""

from __future__ import annotations

import re
from dataclasses import dataclass

from numgap.pipeline.assess.scoring import SamplePlace
from numgap.pipeline.capture import Capture
from numgap.results.comparison import Comparison

_MENTION = re.compile(r"\b([Ss]ample) (\d+)\b|(?<=samples )\[[\d, ]+\]|\[[\d, ]+\](?=: \w+, )")


@dataclass(frozen=True)
class Numbering:
    calls: list[SamplePlace]
    names: list[str]
    """The names of all samples."""

    @property
    def has_steps(self) -> bool:
        return any(step for _, step in self.calls)

    def places(self, run: Capture) -> list[SamplePlace]:
        return [self.calls[sample.number] for sample in run.samples]

    def renamed(self, text: str) -> str:
        def replaced(found: re.Match[str]) -> str:
            calls = [int(digits) for digits in re.findall(r"\d+", found[0])]
            if max(calls, default=0) >= len(self.calls):
                return found[0]
            if not found[1]:
                return str([self.calls[call][self.has_steps] for call in calls])
            sample, step = self.calls[calls[0]]
            if self.has_steps:
                return f"{found[1][0]}tep {step} of sample {sample}"
            return f"{found[1]} {sample} ({self.names[sample]})"

        return _MENTION.sub(replaced, text)

    def apply(self, result: Comparison, run: Capture) -> None:
        places, kinds = self.places(run), {site.name: site.kind for site in result.sites}
        for finding in result.findings:
            finding.explanation = self.renamed(finding.explanation)
            if (call := finding.evidence.get("first_sample")) is not None:
                # Export has seen every call, and the target those that it can run.
                is_exports = kinds.get(finding.site) == "export"
                sample, step = (self.calls if is_exports else places)[int(call)]
                finding.evidence["first_sample"] = sample
                finding.evidence |= {"first_step": step} if self.has_steps else {}
        result.notes = list(map(self.renamed, result.notes))
        result.unchecked = list(map(self.renamed, result.unchecked))
        result._tensors = {
            (name, places[call][self.has_steps]): tensors
            for (name, call), tensors in result._tensors.items()
        }
