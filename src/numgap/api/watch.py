"""`numgap.watch`: puts a watcher on a model that trains."""

from __future__ import annotations

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

from torch import nn

from numgap.errors import InputError
from numgap.pipeline.versions import versions_with
from numgap.render.training_log import first_nan_text
from numgap.results.training.rows import FirstNan
from numgap.storage.yaml_document import Word, located
from numgap.training import shards
from numgap.training.binding import bind
from numgap.training.config.sections import Config, read_config
from numgap.training.features.catalogue import Catalogue
from numgap.training.layers import blocks_of, layers_of
from numgap.training.nan.guard import Guard
from numgap.training.nan.verdict import NanJudge
from numgap.training.plan import LayerPlan, SharedState
from numgap.training.ranks import Ranks
from numgap.training.recipes import DELAYED, read_recipe
from numgap.training.sinks import LogOutputs
from numgap.training.watcher import Watcher

PathName = str | os.PathLike[str]

_EVERY_LAYER = "every_layer"
_log = logging.getLogger("numgap")


@dataclasses.dataclass(frozen=True)
class WatchOptions:
    """The arguments of `watch`, and two that only the stand-in for Transformer Engine sets."""

    config: Any
    log_dir: PathName | None
    recipe: Any
    feature_dirs: Any
    sinks: Any
    start_step: int | None
    first_nan: bool | str = True
    scaler: Any = None
    group: Any = None
    tp_group: Any = None
    has_engine_names: bool = False
    pools_weights: bool = True


def watch(
    model: nn.Module | Sequence[nn.Module],
    config: PathName | Mapping[str, Any] | None = None,
    log_dir: PathName | None = "numgap-logs",
    *,
    recipe: str | Mapping[str, Any] | None = None,
    feature_dirs: PathName | Sequence[PathName] | None = None,
    sinks: Any = (),
    start_step: int | None = None,
    first_nan: bool | Literal["every_layer"] = True,
    scaler: Any = None,
    group: Any = None,
    tp_group: Any = None,
) -> Watcher:
    """Watch a model's tensors while it trains. Call the result's `step()` after each update.

    Args:
        model: The module, after any parallel wrapping; or a list of a pipeline's stages.
        config: A YAML file or a dict, in Transformer Engine's format. Without one, the activation,
            weight and gradient of every linear layer and convolution are logged.
        log_dir: The folder for `stats.jsonl`, or None for no files. An existing log is continued.
        recipe: A low precision to simulate in every GEMM, such as `"mxfp8"`.
        feature_dirs: Folders or files with features of your own.
        sinks: Where else the rows go: `"tensorboard"`, `"text"`, a function or a writer.
        start_step: The number of the first step. By default, the one after the log's last.
        first_nan: Report the first NaN or infinity. On a config's idle steps a repeated block is
            scanned as one layer, unless this is `"every_layer"`.
        scaler: The loss scaler, or whether there is one. A `GradScaler` is found by itself.
        group: The ranks that pool their statistics: a process group, None for all, or False for
            this rank alone.
        tp_group: The tensor-parallel group, if the parameters are not DTensors.

    Raises:
        InputError: The config, a feature, an option or the log folder cannot be used.
    """
    options = WatchOptions(
        config, log_dir, recipe, feature_dirs, sinks, start_step, first_nan, scaler, group, tp_group
    )
    return start_watcher(model, options)


def start_watcher(model: object, options: WatchOptions) -> Watcher:
    models, start_step = _modules(model), options.start_step
    if start_step is not None and not (isinstance(start_step, Integral) and start_step >= 0):
        raise InputError(f"start_step is {start_step!r}. Give a whole number, from 0 up.")
    if options.first_nan not in (True, False, _EVERY_LAYER):
        raise InputError(f"first_nan is {options.first_nan!r}. Give True, False or 'every_layer'.")
    config = load_config(options.config, options.feature_dirs)
    if options.recipe is not None:
        config.recipe = read_recipe(located(options.recipe, "recipe"), Word("recipe"))
    tp_group = options.tp_group or shards.tensor_parallel_group(models)
    ranks = Ranks(options.group, tp_group, pools_weights=options.pools_weights)
    folder = None if options.log_dir is None else Path(options.log_dir).expanduser().absolute()
    layers = layers_of(models)
    if options.has_engine_names:
        layers = [dataclasses.replace(layer, name=layer.engine_name) for layer in layers]
    run = SharedState(ranks, folder)
    # A pipeline stage has only some of the layers.
    plans = bind(config, layers, run, is_partial=ranks.is_one_of_many)
    simulated = _simulations(plans)
    if options.group is False and ranks.tp_size > 1:
        run.warn(
            "With group=False, the statistics of a sharded tensor are those of this rank's part."
        )

    def open_outputs() -> LogOutputs:
        outputs = LogOutputs(folder, _several(options.sinks), ranks, simulated, versions_with())
        run.step = outputs.next_step if start_step is None else int(start_step)
        if start_step is None and run.step and ranks.is_leader:
            _log.warning(
                "numgap: %s holds a log, so this run goes on from step %d. Give start_step, or "
                "another log_dir, to start elsewhere.",
                options.log_dir,
                run.step,
            )
        run.first_step = run.step
        outputs.begin(run.step)
        return outputs

    def announce(report: FirstNan) -> None:
        _log.error("%s", first_nan_text(report, simulated))

    is_thorough = options.first_nan == _EVERY_LAYER or options.config is None
    guard = Guard(
        {} if is_thorough else blocks_of(models),
        is_on=bool(options.first_nan),
        # A module may hold collectives, which one rank alone must not run again.
        may_replay=not ranks.is_one_of_many,
    )
    verdict = NanJudge(models, guard, options.scaler)
    watcher = Watcher(config, plans, run, guard, verdict, open_outputs, announce)
    if run.step and config.recipe and config.recipe.name == DELAYED:
        run.warn(f"{DELAYED} begins anew with no history, so step {run.step} has the scale 1.")
    for plan in plans:
        if description := plan.describe():
            _log.info("%s: %s", plan.layer.name, description)
    return watcher


def load_config(config: object, feature_dirs: object) -> Config:
    return read_config(config, Catalogue(_several(feature_dirs)))


def _several(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple | set) else [given]


def _modules(model: object) -> list[nn.Module]:
    models = _several(model)
    if not models or not all(isinstance(each, nn.Module) for each in models):
        raise InputError(
            f"The model is of type {type(model).__name__}. Give a torch.nn.Module; for a compiled "
            "function, the module that it calls."
        )
    return models


def _simulations(plans: Sequence[LayerPlan]) -> list[str]:
    recipes = [f"the recipe {plan.caster.recipe.name}" for plan in plans if plan.caster]
    uses = (bound.use for plan in plans for actors in plan.actors.values() for bound in actors)
    return list(
        dict.fromkeys([*recipes, *(f"the feature {use.key}" for use in uses if use.tensor)])
    )
