"""Matches a config's sections with a model's layers, before anything runs."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence

from numgap.errors import InputError
from numgap.storage.yaml_document import ConfigError
from numgap.training.config.parameters import construct
from numgap.training.config.sections import Config, Section
from numgap.training.layers import Layer
from numgap.training.plan import Bound, LayerPlan, SharedState, Use
from numgap.training.products.float8 import is_float8
from numgap.training.recipes import Caster
from numgap.training.vocabulary import ATTENTION_LOGITS, INSPECTED, TENSORS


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
                if use.tensor != ATTENTION_LOGITS:
                    _add(plans[layer], use)
        for use in (use for use in section.uses if use.tensor == ATTENTION_LOGITS and picked):
            for layer in _attentions(use, layers, picked, is_partial):
                if all(
                    bound.use.key != use.key for bound in plans[layer].inspectors[ATTENTION_LOGITS]
                ):
                    _add(plans[layer], use)
        _check_actors(section, picked)
    if complaints and not owners and not is_partial:
        raise complaints[0]
    for complaint in complaints:
        run.warn(str(complaint))
    if config.recipe and not is_partial and not any(plan.caster for plan in plans.values()):
        raise InputError(
            "The model has no linear layer or convolution to simulate. Remove the recipe."
        )
    return list(plans.values())


def unshown_tensors(
    plans: Sequence[LayerPlan], run: SharedState, last_step: int, *, only_unknown: bool = False
) -> Iterator[str]:
    """Yields a complaint for each tensor that was due up to this step, and never came."""
    uses = {
        bound.use.tensor: bound.use
        for plan in plans
        for role, bounds in plan.inspectors.items()
        if role not in run.shown and role not in (INSPECTED if only_unknown else TENSORS)
        for bound in bounds
        if bound.use.schedule.has_any(run.first_step, last_step)
    }
    for name, use in uses.items():
        if name == ATTENTION_LOGITS:
            why = "They show in eager code that calls scaled_dot_product_attention or a softmax."
        elif name in INSPECTED:
            why = "No optimizer that has updated those layers has such a tensor."
        else:
            why = (
                f"Choose from {', '.join(INSPECTED)}. For a tensor of your own, call "
                "watcher.inspect() in the first step that logs it, or give it a later start_step."
            )
        yield f"{use.key} has never seen the tensor {name!r}. {why}"


def _caster(config: Config, layer: Layer, run: SharedState) -> Caster | None:
    if config.recipe is None or not layer.has_gemms or is_float8(layer.module):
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


def _attentions(
    use: Use, layers: Sequence[Layer], picked: list[Layer], is_partial: bool
) -> list[Layer]:
    """Returns the attention modules that are selected, or hold a selected layer, or lie in one."""
    paths = [f"{layer.name}.".lstrip(".") for layer in picked]
    found = [
        layer
        for layer in layers
        if layer.is_attention
        for own in [f"{layer.name}.".lstrip(".")]
        if any(path.startswith(own) or own.startswith(path) for path in paths)
    ]
    if not found and not is_partial:
        raise ConfigError(
            use.key,
            f"{use.key} would never see {ATTENTION_LOGITS!r}: the section selects no attention "
            "module, and no layer of one. Select one, or remove that tensor.",
        )
    return found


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
