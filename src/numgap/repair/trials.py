"""Builds sets of changes, runs them on the real target, and keeps the best."""

from __future__ import annotations

import dataclasses
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from numgap.errors import NumgapError
from numgap.ir.graph import Op, traced_outputs
from numgap.loading.model_spec import ModelSpec
from numgap.numerics.closeness import comparable
from numgap.pipeline.assess.scoring import metric_of, unpadded_snr
from numgap.pipeline.capture import AnalysedRun, Capture
from numgap.pipeline.options import Options
from numgap.pipeline.run import examine
from numgap.repair.bar import Bar
from numgap.results.comparison import Finding
from numgap.results.recipe import Change, Recipe
from numgap.results.repair import TradeOff
from numgap.targets.base import Target


class Quality(NamedTuple):
    snr_db: float
    metric: float | None


@dataclass(eq=False)
class Trial:
    recipe: Recipe
    examined: AnalysedRun
    overall: Quality
    judged: Quality
    """The quality on the samples that were held out, if there are any."""
    size: int | None

    @property
    def run(self) -> Capture:
        return self.examined.runs[0]

    @property
    def urgent(self) -> list[Finding]:
        return [finding for finding in self.examined.result.findings if finding.is_urgent]

    @property
    def rounds(self) -> bool:
        return self.run.rounds

    def meets(self, bar: Bar) -> bool:
        return bar.is_met(*self.overall) and bar.is_met(*self.judged)

    def rank(self, bonus_db: float = 0.0) -> tuple[int, float]:
        return -len(self.urgent), comparable(self.overall.snr_db) + bonus_db

    def ops_of(self, finding: Finding) -> list[Op]:
        """The site's operators, in execution order."""
        graph = self.run.program.graph
        sites = (site for site in self.examined.result.sites if site.name == finding.site)
        names = {operator.name for site in sites for operator in site.operators}
        return [op for name, op in graph.ops.items() if name in names]


class Trials:
    def __init__(self, spec: ModelSpec, target: Target, options: Options, folder: Path) -> None:
        """`options` hold the recipe without any change."""
        assert options.recipe is not None
        self.spec, self.target = spec, target
        self._options, self._blank, self._folder = options, options.recipe, folder
        self.builds = 0
        self.failures: list[str] = []
        self.passed: list[TradeOff] = []
        self.first = self._build(self._blank)

    def announce(self, step: str) -> None:
        self._options.announce(step)

    def attempt(self, changes: Iterable[Change]) -> Trial | None:
        """None if the target cannot build or run the model with these changes."""
        try:
            return self._build(dataclasses.replace(self._blank, changes=tuple(changes)))
        except NumgapError as error:
            self.failures.append(str(error).splitlines()[0])
            shutil.rmtree(self._folder / str(self.builds), ignore_errors=True)
            return None

    def discard(self, trial: Trial) -> None:
        """Free the disk space of a build that will not ship."""
        if trial is not self.first:
            shutil.rmtree(trial.examined.job.folder, ignore_errors=True)

    def files(self, trial: Trial) -> dict[str, Path]:
        return self.target.artefact(trial.examined.job.folder)

    def latency(self, trial: Trial) -> float | None:
        return self.target.latency(trial.examined.job, trial.run.samples[0].flat)

    def _build(self, recipe: Recipe) -> Trial:
        self.builds += 1
        folder = self._folder / str(self.builds)
        folder.mkdir()
        options = dataclasses.replace(
            self._options,
            recipe=recipe,
            announce=lambda step: self.announce(f"Build {self.builds}: {step}"),
        )
        examined = examine(self.spec, self.target, options, folder)
        # The search reads only outputs and findings, and keeps several trials.
        examined.result._tensors = {}
        for run in examined.runs:
            run.program.graph.dequantized.clear()
            for call in run.trace.calls:
                call.tensors = {}
        overall = _quality(examined.runs, None)
        judged = _quality(examined.runs, recipe) if held_out(examined.runs, recipe) else overall
        trial = Trial(recipe, examined, overall, judged, self.target.size(examined.job))
        start = self.first.size if self.builds > 1 else trial.size
        added = None if trial.size is None or start is None else trial.size - start
        self.passed.append(TradeOff(len(recipe.changes), *judged, added, built=True))
        return trial


def held_out(runs: Sequence[Capture], recipe: Recipe) -> list[int]:
    return sorted(s.number for run in runs for s in run.samples if recipe.is_held_out(s.number))


def _quality(runs: Sequence[Capture], recipe: Recipe | None) -> Quality:
    """Scores the samples that `recipe` holds out, or all. The worst control-flow path counts."""
    figures, scores = [], []
    for run in runs:
        calls = zip(run.samples, traced_outputs(run.trace), strict=True)
        kept = [(s, own) for s, own in calls if recipe is None or recipe.is_held_out(s.number)]
        if kept:
            reference, results = [s.reference for s, _ in kept], [own for _, own in kept]
            figures.append(unpadded_snr([sample for sample, _ in kept], results))
            score = metric_of(run, reference, results)
            scores += [] if score is None else [score] * len(kept)
    return Quality(min(figures, key=comparable), sum(scores) / len(scores) if scores else None)
