"""The rows of a comparison's screen about its task, its data and its steps."""

from __future__ import annotations

import math
from collections.abc import Iterator

from rich.console import RenderableType

from numgap.render.text import columns, counted, plain
from numgap.results.comparison import Comparison
from numgap.results.workload import DecodeStep, TaskDamage

_MOST_NAMED, _MOST_LAYERS = 3, 8


def workload_facts(result: Comparison) -> Iterator[tuple[str, str]]:
    if result.task is not None:
        yield "task", _damage(result.task)
    if len(result.steps) > 1:
        yield "steps", _course(result.steps)
    if (data := result.data) is None or result.samples < 2:
        return
    worst = (f"{each.name} ({each.snr_db:.1f} dB)" for each in data.worst[:_MOST_NAMED])
    yield "worst", ", ".join(worst)
    if len(data.examined) < result.samples:
        listed = ", ".join(map(str, data.examined))
        plural = "s" * (len(data.examined) > 1)
        yield "examined", f"the faults, stages and tensors are of the sample{plural} {listed}"


def steps(result: Comparison, most_layers: int | None = _MOST_LAYERS) -> RenderableType:
    names = [name for name in result.steps[0].layers if all(name in s.layers for s in result.steps)]
    stride = -(-len(names) // most_layers) if most_layers and names else 1
    shown = names[::-stride][::-1]
    titles = (f">{'.'.join(name.split('.')[-2:])}" for name in shown)
    table = columns(">step", ">output dB", ">KL", "token", *titles)
    for step in result.steps:
        figures = (str(step.step), f"{step.snr_db:.1f}", f"{step.kl_divergence:.2g}")
        layers = (f"{step.layers[name]:.1f}" for name in shown)
        table.add_row(*map(plain, (*figures, "same" if step.agrees else "other", *layers)))
    return table


def _damage(task: TaskDamage) -> str:
    if task.cosine is not None:
        count = counted(task.predictions, "embedding")
        return f"the cosine is {task.cosine:.6f} over {count}, and {task.worst_cosine:.6f} at worst"
    assert task.top1_agreement is not None
    noun = "token" if task.kind == "generate" else "prediction"
    agreeing = round(task.top1_agreement * task.predictions) if task.predictions else 0
    text = f"top-1 agrees on {agreeing:,} of {counted(task.predictions, noun)}"
    text += f"; KL divergence {task.kl_divergence:.2g}"
    if (first := task.first_difference) and task.kind == "generate":
        text += f"; the first other token is at step {first.step} of sample {first.sample}"
    return text


def _course(steps: list[DecodeStep]) -> str:
    prefill, *decoded = steps
    worst = min(decoded, key=lambda step: (not math.isnan(step.snr_db), step.snr_db))
    return (
        f"prefill {prefill.snr_db:.1f} dB; decoding {decoded[0].snr_db:.1f} dB at first, "
        f"{worst.snr_db:.1f} dB at worst (step {worst.step}), {decoded[-1].snr_db:.1f} dB at last"
    )
