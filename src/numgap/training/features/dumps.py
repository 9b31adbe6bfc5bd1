"""The feature `DumpTensors`."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from numgap.results.training.rows import role_of
from numgap.storage.atomic_file import write_whole
from numgap.training.plan import Feature, FeatureContext

FORMAT = 1
_KIND = "numgap tensor dump"
_UNSAFE = re.compile(r'[. /\\:*?"<>|\x00-\x1f]')
_LONGEST_NAME = 200


@dataclass
class DumpTensors(Feature):
    """Writes tensors to files in the log folder."""

    high_precision_tensor: bool = False
    quantized_tensor: bool = False

    def inspect(self, tensor: Tensor, context: FeatureContext) -> None:
        plan, role = context._plan, role_of(context.tensor)
        tensors = {"high_precision": tensor} if self.high_precision_tensor else {}
        details = {"kind": _KIND, "format": str(FORMAT), "layer": context.layer}
        if self.quantized_tensor and (recipe := plan.recipe_of(role)):
            _, cast, restore = plan.shown_cast(role, tensor, recipe)
            tensors["quantized"] = restore(cast.dequantized())
            tensors |= {"codes": cast.codes.bfloat16(), "scale_inv": cast.scale_inv}
            details |= {"simulated": recipe} if plan.caster else {}
        elif self.quantized_tensor:
            plan.run.warn("DumpTensors has no quantized form of a tensor that no recipe casts.")
        if tensors:
            copies = {
                key: value.to("cpu", memory_format=torch.contiguous_format, copy=True)
                for key, value in tensors.items()
            }
            write_whole(_free_path(context), _KIND.encode(), [save(copies, details)])

    def _prepare(self, context: FeatureContext) -> None:
        if context._plan.run.folder is None:
            raise ValueError("It writes files. Give it a folder, with `log_dir`.")
        if not self.high_precision_tensor and not self.quantized_tensor:
            context._plan.run.warn(
                "DumpTensors writes nothing. Set `high_precision_tensor` or `quantized_tensor`."
            )


def _free_path(context: FeatureContext) -> Path:
    """Returns the dump's path. A later micro-batch gets a number, so that none is lost."""
    run = context._plan.run
    assert run.folder is not None
    own = run.folder / "tensor_dumps" / f"rank_{run.ranks.rank}"
    if not run.has_dumped:
        run.has_dumped = True
        _set_aside(own, run.first_step)
    folder = own / f"iter_{context.step:06d}"
    name = _UNSAFE.sub("_", f"{context.layer}_{context.tensor}")
    name = name.encode()[-_LONGEST_NAME:].decode(errors="ignore")
    paths = (folder / f"{name}{f'.{n}' if n else ''}.safetensors" for n in itertools.count())
    return next(path for path in paths if not path.exists())


def _set_aside(folder: Path, first_step: int) -> None:
    """Renames the dumps that an earlier start wrote for the steps that this one repeats."""
    for step in list(folder.glob("iter_*")):
        number = step.name.removeprefix("iter_")
        if number.isdecimal() and int(number) >= first_step:
            names = (f"superseded_{n}_{step.name}" for n in itertools.count(1))
            step.rename(next(folder / name for name in names if not (folder / name).exists()))
