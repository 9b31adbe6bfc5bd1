"""`numgap.watch` puts a watcher on a model that trains, and `numgap.replay` reruns a kept step."""

from __future__ import annotations

import dataclasses
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn

from numgap.errors import InputError
from numgap.pipeline.versions import versions_with
from numgap.render.training_log import event_text, first_nan_text
from numgap.results.training.rows import FirstNan, TrainingEvent
from numgap.storage.yaml_document import Word, located
from numgap.training import shards
from numgap.training.binding import bind
from numgap.training.config.sections import Config, read_config
from numgap.training.features.catalogue import Catalogue
from numgap.training.layers import blocks_of, layers_of
from numgap.training.loop.following import StepFollower
from numgap.training.loop.kept_steps import StepKeeper, kept_step_in, replay_step
from numgap.training.loop.monitor import LoopMonitor
from numgap.training.loop.parameters import ModelParameters
from numgap.training.nan.guard import Guard
from numgap.training.outputs import LogOutputs, RunFacts
from numgap.training.plan import LayerPlan, SharedState
from numgap.training.products.coverage import ProductCoverage
from numgap.training.ranks import Ranks
from numgap.training.recipes import DELAYED, read_recipe
from numgap.training.watcher import Watcher, WatcherParts

PathName = str | os.PathLike[str]

_EVERY_LAYER = "every_layer"
_log = logging.getLogger("numgap")


@dataclasses.dataclass(frozen=True)
class WatchOptions:
    """The arguments of `watch`, and those that only the adapters for other libraries set."""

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
    keep_failing_steps: bool = False
    has_engine_names: bool = False
    takes_given_names: bool = True
    pools_weights: bool = True
    may_follow_optimizer: bool = True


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
    keep_failing_steps: bool = False,
) -> Watcher:
    """Watch a model, its loss and its optimizer while it trains.

    Call the result's `step()` after each update. If you never do, the steps follow the optimizer's.

    Args:
        model: The module, after any parallel wrapping; or a list of a pipeline's stages.
        config: A YAML file or a dict, in Transformer Engine's format. Without one, the activation,
            weight and gradient of every linear layer and convolution are logged.
        log_dir: The folder for `stats.jsonl`, or None for no files. A resumed run continues
            its log, and a new one moves it to `earlier_runs`.
        recipe: A low precision to simulate in every GEMM, such as `"mxfp8"`.
        feature_dirs: Folders or files with features of your own.
        sinks: Where else the rows go: `"tensorboard"`, `"text"`, a function or a writer.
        start_step: The number of the first step. By default 0, or for a resumed run the one
            after the log's last.
        first_nan: Report NaN, infinities, spikes and the other events. On idle steps a repeated
            block is scanned as one layer, unless this is `"every_layer"`.
        scaler: The loss scaler, or whether there is one. A `GradScaler` is found by itself.
        group: The ranks that pool their statistics: a process group, None for all, or False for
            this rank alone.
        tp_group: The tensor-parallel group, if the parameters are not DTensors.
        keep_failing_steps: Store the inputs, random state and weights of a step with a NaN or a
            spike, for `numgap.replay`. It costs a copy of the weights in every step.

    Raises:
        InputError: The config, a feature, an option or the log folder cannot be used.
    """
    rest = first_nan, scaler, group, tp_group, keep_failing_steps
    options = WatchOptions(config, log_dir, recipe, feature_dirs, sinks, start_step, *rest)
    return start_watcher(model, options)


def replay(
    kept: PathName,
    model: nn.Module | Sequence[nn.Module],
    loss: Callable[[Any], Tensor] | None = None,
    *,
    step: int | None = None,
) -> list[Any]:
    """Run a step that `watch(keep_failing_steps=True)` kept, forward and backward.

    The model gets that step's weights, and is left with its gradients.

    Args:
        kept: The log folder, or one file of its `kept_steps`.
        model: A model built like the watched one.
        loss: A function of the model's output. By default the backward pass begins with the
            gradients that the step's own loss gave.
        step: By default, the first kept step with a NaN, or else the first.

    Returns:
        The output of each of the step's calls, such as its micro-batches.
    """
    path = Path(kept).expanduser()
    if path.is_dir():
        path = kept_step_in(path, step, Ranks(group=False).rank)
    return replay_step(path, _modules(model), loss)


def start_watcher(model: object, options: WatchOptions) -> Watcher:
    models, start_step = _modules(model), options.start_step
    if start_step is not None and not (isinstance(start_step, Integral) and start_step >= 0):
        raise InputError(f"start_step is {start_step!r}. Give a whole number, from 0 up.")
    if options.first_nan not in (True, False, _EVERY_LAYER):
        raise InputError(f"first_nan is {options.first_nan!r}. Give True, False or 'every_layer'.")
    if options.keep_failing_steps and (options.log_dir is None or not options.first_nan):
        raise InputError("keep_failing_steps needs a log_dir, and first_nan to find those steps.")
    config = load_config(options.config, options.feature_dirs)
    if options.recipe is not None:
        config.recipe = read_recipe(located(options.recipe, "recipe"), Word("recipe"))
    tp_group = options.tp_group or shards.tensor_parallel_group(models)
    ranks = Ranks(options.group, tp_group, options.pools_weights, models)
    folder = None if options.log_dir is None else Path(options.log_dir).expanduser().absolute()
    layers = layers_of(models, takes_given_names=options.takes_given_names)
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

    def announce(found: FirstNan | TrainingEvent) -> None:
        if isinstance(found, FirstNan):
            _log.error("%s", first_nan_text(found, simulated, is_first=watcher.first_nan is found))
        else:
            _log.warning("%s", event_text(found, simulated))

    # A module may hold collectives, which one rank alone must not run again.
    may_replay = not ranks.is_one_of_many
    is_on_cpu = all(parameter.is_cpu for each in models for parameter in each.parameters())
    # With no config it is exact: by running a block again, or else by scanning every layer.
    is_exact = options.first_nan == _EVERY_LAYER
    is_thorough = is_exact or (options.config is None and not (may_replay and is_on_cpu))
    blocks = {} if is_thorough else blocks_of(models)
    guard = Guard(blocks, is_on=bool(options.first_nan), may_replay=may_replay)
    parameters = ModelParameters(models, layers)
    facts = RunFacts(
        simulated, versions_with(), guard.is_on, ProductCoverage(plans, parameters, run).text
    )
    first_step = None if start_step is None else int(start_step)
    watcher = Watcher(
        WatcherParts(
            config,
            plans,
            run,
            guard,
            LoopMonitor(parameters, plans, run, guard, options.scaler, may_wait=is_exact),
            StepFollower(parameters) if options.may_follow_optimizer else None,
            StepKeeper(models, run) if options.keep_failing_steps else None,
            lambda: LogOutputs(run, _several(options.sinks), parameters, facts, first_step),
            announce,
        )
    )
    if run.step and config.recipe and config.recipe.name == DELAYED:
        run.warn(f"{DELAYED} begins anew with no history, so step {run.step} has the scale 1.")
    for plan in plans:
        if description := plan.describe():
            _log.info("%s: %s", plan.layer.name, description)
    return watcher


def load_config(config: object, feature_dirs: object) -> Config:
    return read_config(config, catalogue_of(feature_dirs))


def catalogue_of(feature_dirs: object) -> Catalogue:
    return Catalogue(_several(feature_dirs))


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
