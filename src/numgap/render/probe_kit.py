"""The screen of `numgap probe`."""

from __future__ import annotations

from pathlib import Path

from rich.console import RenderableType

from numgap.render.text import facts
from numgap.results.probe_kit import ProbeKit


def summary(kit: ProbeKit, folder: Path, next_command: str) -> RenderableType:
    ways = ["python run.py", *(["sh run.sh path/to/executor_runner"] if kit.fits_runner else [])]
    memory = f"{kit.added_bytes / 1e6:,.2f} MB more memory"
    return facts(
        [
            ("wrote", f"{folder}: {kit.model} for {kit.target}"),
            ("samples", str(kit.samples)),
            ("probes", f"{len(kit.probes)}, which take {memory}"),
            *(("note", note) for note in kit.notes),
            ("there", ", or ".join(ways)),
            ("then", f"copy its outputs folder back into {folder}"),
            ("next", next_command),
        ]
    )
