"""The text of a bug report. It is made from the script alone, so it holds nothing of the model."""

from __future__ import annotations

import platform
import re
from collections.abc import Iterator
from pathlib import Path

import torch

from numgap.reproducer.codegen.script import Script
from numgap.reproducer.minify.trial import Showing
from numgap.results.reproducer import SCRIPT, VALUES, Reproducer

_STAGES = {
    "exported": "The program is already wrong for this call after `torch.export`.",
    "quantized": "The result is already wrong after quantization, before any lowering.",
    "converted": "The result is already wrong in the converted model, before a runtime has it.",
    "optimized": "The converted model is right until the converter's optimizer has run.",
}


def issue_text(result: Reproducer, showing: Showing, script: Script) -> str:
    return "\n\n".join(_paragraphs(result, showing, script)) + "\n"


def _paragraphs(result: Reproducer, showing: Showing, script: Script) -> Iterator[str]:
    finding, tolerance = showing.finding, showing.tolerance
    yield f"# {_escaped(script.title)}"
    needs = f"It needs {_listed(result.needs)} to show." if result.needs else ""
    summary = ["The module below silently gives a wrong result.", _STAGES.get(finding.stage), needs]
    yield " ".join(filter(None, summary))
    yield f"numgap's diagnosis: {_escaped(finding.explanation)}"
    yield "## To reproduce"
    yield (
        f"`python {SCRIPT}` exits with 1 while the results differ, with 0 once they agree, and "
        "with 2 if it cannot run."
    )
    if script.carried:
        yield f"`{SCRIPT}` is attached, since it includes our own code for building. Its module:"
    yield _fenced(result.module if script.carried else script.text, "python")
    yield _values(result)
    yield "## Expected and actual"
    yield _fenced(result.output, "text") if result.output else f"**Not run.** {result.reason}"
    yield (
        f"The tolerance is `rtol={tolerance.rtol!r}, atol={tolerance.atol!r}`. Rounding takes up "
        f"{tolerance.noise:.1%} of it ({tolerance.basis})."
    )
    yield "## Versions"
    rows = (result.versions | _machine()).items()
    yield "\n".join(
        ["| | |", "|---|---|", *(f"| {_escaped(k)} | {_escaped(v)} |" for k, v in rows)]
    )


def _values(result: Reproducer) -> str:
    if not result.kept:
        return (
            "The operators' arguments are the original model's. No tensor is: all are seeded "
            "random numbers or zeros."
        )
    rows = [
        f"- `{kept.name}` ({kept.kind}): {kept.values:,} value{'s' * (kept.values != 1)}, "
        + (f"in the attached `{VALUES}`" if kept.in_file else "in the script")
        for kept in result.kept
    ]
    lead = "Random values did not show the fault, so these are **kept from the original model**:"
    return "\n".join([lead, "", *rows])


def _machine() -> dict[str, str]:
    """Describes the system and the processor, which decides among kernels."""
    info = Path("/proc/cpuinfo")
    named = re.search(r"^model name\s*: (.*)", info.read_text(), re.M) if info.exists() else None
    processor = named[1] if named else platform.processor()
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "processor": f"{processor} ({torch.backends.cpu.get_cpu_capability()})".strip(),
    }


def _listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*<>\[\]|#@~$&]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))


def _fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"
