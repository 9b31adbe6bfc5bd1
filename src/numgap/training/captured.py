"""Runs a config's inspecting features on the tensors that a comparison captured."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from torch import Tensor, nn

from numgap.results.comparison import Comparison, SiteStatistic
from numgap.training.binding import bind
from numgap.training.config.sections import Config
from numgap.training.features.dumps import DumpTensors
from numgap.training.inspection import inspect
from numgap.training.layers import GemmAxes, Layer, layers_of
from numgap.training.plan import LayerPlan, SharedState, Use
from numgap.training.ranks import Ranks
from numgap.training.readings import RankReadings, Readings, pooled_rows
from numgap.training.vocabulary import FORWARD


def add_statistics(result: Comparison, config: Config, model: object) -> None:
    """Fills the result's `statistics`.

    Each sample is a step, and a site belongs to its module's layer.
    """
    sections = [
        dataclasses.replace(section, uses=[use for use in section.uses if _applies(use)])
        for section in config.sections
    ]
    layers = _layers(result, model)
    runs = [SharedState(Ranks(group=False), None, is_quiet=True) for _ in ("reference", "target")]
    sides = [
        {plan.layer.name: plan for plan in bind(Config(sections), layers, run, is_partial=True)}
        for run in runs
    ]
    for sample in sorted({sample for _, sample in result._tensors}):
        for site in result.sites:
            if (site.name, sample) not in result._tensors:
                continue
            tensors, is_weight = result.tensors(site, sample), site.kind == "weight"
            reference, target = (
                dict(_measured(plans[site.module], sample, tensor, is_weight))
                for plans, tensor in zip(sides, (tensors.reference, tensors.target), strict=True)
            )
            result.statistics += [
                SiteStatistic(
                    site.name, site.module, sample, *key, reference.get(key), target.get(key)
                )
                for key in reference | target
            ]
    result.notes += runs[1].warnings
    kept = {use.key for section in sections for use in section.uses}
    skipped = [use.key for s in config.sections for use in s.uses if use.key not in kept]
    if names := ", ".join(dict.fromkeys([*skipped, *["the recipe"] * bool(config.recipe)])):
        result.notes.append(f"Left out of the config, as they apply only to training: {names}.")


def _applies(use: Use) -> bool:
    return use.gemm is None and use.tensor in FORWARD and use.kind is not DumpTensors


def _layers(result: Comparison, model: object) -> list[Layer]:
    known = {x.name: x for x in layers_of([model])} if isinstance(model, nn.Module) else {}
    # All have a layout, since here a name selects any module.
    return [
        dataclasses.replace(known[name], layout=known[name].layout or GemmAxes())
        if name in known
        else Layer(name, f"model.{name}".rstrip("."), nn.Module(), (), GemmAxes())
        for name in dict.fromkeys(site.module for site in result.sites)
    ]


def _measured(
    plan: LayerPlan, sample: int, tensor: Tensor, is_weight: bool
) -> Iterator[tuple[tuple[str, str], float]]:
    run = plan.run
    run.step, run.first_step, run.readings = sample, sample, Readings()
    plan.begin_step()
    name = "weight" if is_weight else "output" if "output" in plan.due else "activation"
    if tensor.is_floating_point():
        inspect(plan, name, tensor)
    for row in pooled_rows(sample, [RankReadings(None, 0, run.readings.settle())]):
        yield (name, row.stat), row.value
