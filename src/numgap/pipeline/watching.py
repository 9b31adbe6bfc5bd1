"""The front door for watching a training run."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from numgap.errors import InputError
from numgap.pipeline.versions import versions_with
from numgap.render.training_log import first_nan_text
from numgap.results.training_rows import FirstNan
from numgap.training import shards
from numgap.training.binding import bind
from numgap.training.config.document import Word, located
from numgap.training.config.sections import read_config
from numgap.training.features.catalogue import Catalogue
from numgap.training.layers import layers_of
from numgap.training.nan.verdict import Verdict
from numgap.training.outputs import Outputs
from numgap.training.plan import LayerPlan, Run
from numgap.training.ranks import Ranks
from numgap.training.recipes import read_recipe
from numgap.training.watcher import Watcher

PathLike = str | os.PathLike[str]

_log = logging.getLogger("numgap")


def watch(
    model: nn.Module | Sequence[nn.Module],
    config: PathLike | Mapping[str, Any] | None = None,
    log_dir: PathLike | None = "numgap-logs",
    *,
    recipe: str | Mapping[str, Any] | None = None,
    feature_dirs: PathLike | Iterable[PathLike] | None = None,
    sinks: Any = (),
    start_step: int | None = None,
    first_nan: bool = True,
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
        first_nan: Scan every module on every step, and report the first NaN or infinity.
        scaler: The loss scaler, or whether there is one. A `GradScaler` is found by itself.
        group: The ranks that pool their statistics: a process group, None for all, or False for
            this rank alone.
        tp_group: The tensor-parallel group, if the parameters are not DTensors.

    Raises:
        InputError: The config, a feature, an option or the log folder cannot be used.
    """
    models = _modules(model)
    if start_step is not None and (type(start_step) is not int or start_step < 0):
        raise InputError(f"start_step is {start_step!r}. Give a whole number, from 0 up.")
    parsed = read_config(config, Catalogue(several(feature_dirs)))
    if recipe is not None:
        parsed.recipe = read_recipe(located(recipe, "recipe"), Word("recipe"))
    ranks = Ranks(group, tp_group or shards.tensor_parallel_group(models))
    run = Run(ranks, None if log_dir is None else Path(log_dir).expanduser().absolute())
    plans = bind(parsed, layers_of(models), run)
    simulated = _simulations(plans)

    def open_outputs() -> Outputs:
        outputs = Outputs(run.folder, several(sinks), ranks)
        run.step = outputs.next_step if start_step is None else start_step
        if start_step is None and run.step and ranks.is_leader:
            _log.warning(
                "numgap: %s holds a log, so this run goes on from step %d. Give start_step, or "
                "another log_dir, to start elsewhere.",
                log_dir,
                run.step,
            )
        outputs.begin(run.step, simulated, versions_with())
        return outputs

    def announce(report: FirstNan) -> None:
        _log.error("%s", first_nan_text(report, simulated))

    verdict = Verdict(models, scaler) if first_nan else None
    return Watcher(parsed, plans, run, verdict, open_outputs, announce)


def several(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple | set) else [given]


def _modules(model: object) -> list[nn.Module]:
    models = several(model)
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
