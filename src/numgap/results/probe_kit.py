"""What `numgap probe` wrote."""

from __future__ import annotations

from dataclasses import dataclass

from numgap.results.base import Document

FORMAT = 1


@dataclass
class ProbeKit(Document):
    """A folder to run on a device. Its manifest, `probe.json`, starts with these fields."""

    format: int
    model: str
    target: str
    quantize: str | None
    samples: int
    probes: list[str]
    """The operators whose results the probed program also returns."""
    added_bytes: int
    """The planned memory that it needs beyond the plain program's."""
    fits_runner: bool
    """`executor_runner` can run the samples, with the commands in `run.sh`."""
    notes: list[str]
