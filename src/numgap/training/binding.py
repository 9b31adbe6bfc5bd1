"""Matches a config's sections with a model's layers, before anything runs."""

from __future__ import annotations

import copy
from collections.abc import Sequence

from numgap.errors import InputError
from numgap.storage.yaml_document import ConfigError
from numgap.training.config.parameters import construct
from numgap.training.config.sections import Config, Section
from numgap.training.layers import Layer
from numgap.training.plan import Bound, LayerPlan, SharedState, Use
from numgap.training.recipes import Caster


def bind(
    config: Config, layers: Sequence[Layer], run: SharedState, *, is_partial: bool
) -> list[LayerPlan]:
    """Returns a plan for every layer, selected or not.

    In a partial model, a missing layer only warns.
    """
    plans = {layer: LayerPlan(layer, run, _caster(config, layer, run)) for layer in layers}
    owners: dict[Layer, Section] = {}
    complaints: list[ConfigError] = []
    for section in config.sections:
        picked = section.selector.pick(layers)
        complaints += _complaints(section, layers, picked, is_partial)
        for layer in picked:
            if (other := owners.setdefault(layer, section)) is not section:
                raise ConfigError(
                    section.name,
                    f"The layer {layer.name!r} is in the sections {other.name!r} and "
                    f"{section.name!r}. Narrow one of them, or join their features in one.",
                )
            for use in section.uses:
                _add(plans[layer], use)
        _check_actors(section, picked)
    if complaints and not owners and not is_partial:
        raise complaints[0]
    for complaint in complaints:
        run.warn(str(complaint))
    if config.recipe and not is_partial and not any(plan.caster for plan in plans.values()):
        raise InputError("The model has no linear layer or convolution. Remove the recipe.")
    return list(plans.values())


def _caster(config: Config, layer: Layer, run: SharedState) -> Caster | None:
    if config.recipe is None or not layer.has_gemms:
        return None
    # Peers must round their copies of a tensor alike.
    return Caster(config.recipe, f"{run.ranks.first_peer} {layer.name}")


def _complaints(
    section: Section, layers: Sequence[Layer], picked: list[Layer], is_partial: bool
) -> list[ConfigError]:
    misses = section.selector.misses(layers)
    if misses and section.selector.exact and not is_partial:
        raise misses[0]
    if misses or picked:
        return misses
    some = ", ".join([repr(layer.name) for layer in layers if layer.has_gemms][:4])
    hint = f"The layers have names such as {some}." if some else "Select some by `layer_classes`."
    return [ConfigError(section.selector.key, f"{section.name!r} selects no layer. {hint}")]


def _check_actors(section: Section, picked: list[Layer]) -> None:
    actors = [use for use in section.uses if use.gemm]
    if actors and picked and not any(layer.has_gemms for layer in picked):
        raise ConfigError(
            actors[0].key,
            f"{actors[0].key} acts on GEMMs, and {picked[0].name!r} has none of its own. "
            "Select linear layers or convolutions.",
        )


def _add(plan: LayerPlan, use: Use) -> None:
    if use.gemm and not plan.layer.has_gemms:
        return
    bound = Bound(use, construct(use.kind, copy.deepcopy(use.arguments)))
    try:
        bound.feature._prepare(plan.context(use.tensor, use.gemm))
    except ValueError as error:
        raise ConfigError(use.key, f"{use.key}: {error}") from error
    if use.gemm is None:
        plan.inspectors[str(use.tensor)].append(bound)
        return
    for other in plan.actors[use.gemm]:
        if use.tensor and other.use.tensor == use.tensor:
            raise ConfigError(
                use.key,
                f"{other.use.key} and {use.key} both modify the {use.tensor} for {use.gemm}. "
                "Keep one.",
            )
    plan.actors[use.gemm].append(bound)
