"""Builds sets of changes, runs them on the real target, and keeps the best."""

from __future__ import annotations

import dataclasses
import math
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from numgap.errors import NumgapError
from numgap.ir.graph import Op, traced_outputs
from numgap.loading.model_spec import ModelSpec
from numgap.numerics.closeness import comparable
from numgap.pipeline.capture import AnalysedRun, Capture
from numgap.pipeline.options import Options
from numgap.pipeline.recipe_check import weights_hash
from numgap.pipeline.run import examine
from numgap.repair.bar import Bar, Budget, Quality
from numgap.repair.quality import closeness, quality_of, trade_off
from numgap.results.comparison import Finding
from numgap.results.recipe import FITTING, LEAVING_SCHEME, Change, Recipe
from numgap.results.repair import TradeOff
from numgap.targets.base import Target


@dataclass(eq=False)
class Trial:
    recipe: Recipe
    examined: AnalysedRun
    overall: Quality
    judged: Quality
    """The quality on the samples that were held out, if there are any."""
    size: int | None
    is_too_large: bool
    closeness: float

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
        return bar.is_met(self.overall) and bar.is_met(self.judged) and not self.is_too_large

    def rank(self, bonus_db: float = 0.0) -> tuple[int, bool, float]:
        return -len(self.urgent), not self.is_too_large, self.closeness + bonus_db

    def ops_of(self, finding: Finding) -> list[Op]:
        """The site's operators, in execution order."""
        graph = self.run.program.graph
        sites = (site for site in self.examined.result.sites if site.name == finding.site)
        names = {operator.name for site in sites for operator in site.operators}
        return [op for name, op in graph.ops.items() if name in names]


class Trials:
    def __init__(
        self,
        spec: ModelSpec,
        target: Target,
        options: Options,
        folder: Path,
        bar: Bar,
        budget: Budget,
    ) -> None:
        """`options` hold the recipe without any change."""
        assert options.recipe is not None
        self.spec, self.target = spec, target
        self._options, self._blank, self._folder = options, options.recipe, folder
        self.budget, self.most_bytes = budget, math.inf
        barred = LEAVING_SCHEME if budget.stay_quantized else ()
        self.remedies = [action for action in target.remedies if action not in barred]
        has_logits = spec.task in ("classify", "generate")
        self.by_kl = has_logits and (bar.needs_task or not bar.is_set)
        """Builds are ranked by the task, and not by their SNR."""
        self.builds = 0
        self.failures: list[str] = []
        self.passed: list[TradeOff] = []
        self.first = self._build(self._blank)
        self.most_bytes = budget.most_bytes(self.first.size)

    def announce(self, step: str) -> None:
        self._options.announce(step)

    def attempt(self, changes: Iterable[Change]) -> Trial | None:
        """None if the target cannot build or run the model with these changes."""
        recipe = dataclasses.replace(self._blank, changes=tuple(changes))
        if recipe.with_action(FITTING):
            recipe = dataclasses.replace(recipe, weights=weights_hash(self.spec.model))
        try:
            return self._build(recipe)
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
        size = self.target.size(examined.job)
        is_too_large = (size or 0) > self.most_bytes
        trial = Trial(
            recipe, examined, overall, judged, size, is_too_large, closeness(overall, self.by_kl)
        )
        start = self.first.size if self.builds > 1 else trial.size
        added = None if trial.size is None or start is None else trial.size - start
        self.passed.append(trade_off(len(recipe.changes), judged, added, built=True))
        return trial


def held_out(runs: Sequence[Capture], recipe: Recipe) -> list[int]:
    return sorted(s.number for run in runs for s in run.samples if recipe.is_held_out(s.number))


def _quality(runs: Sequence[Capture], recipe: Recipe | None) -> Quality:
    """Scores the samples that `recipe` holds out, or all. The worst control-flow path counts."""
    parts = []
    for run in runs:
        calls = zip(run.samples, traced_outputs(run.trace), strict=True)
        kept = [(s, own) for s, own in calls if recipe is None or recipe.is_held_out(s.number)]
        if kept:
            parts += [quality_of(run, *zip(*kept, strict=True))] * len(kept)
    snr_db, *others = zip(*parts, strict=True)
    means = (None if None in own else sum(own) / len(own) for own in others)
    return Quality(min(snr_db, key=comparable), *means)
