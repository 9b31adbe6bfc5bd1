"""A probe folder's `probe.json`: all that is needed to read the outputs that come back."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numgap.errors import InputError, summarize
from numgap.results import strict_json
from numgap.results.probe_kit import FORMAT, ProbeKit
from numgap.storage.limits import read_json
from numgap.targets.executorch.probing.instrument import ProbePlan

COMMAND = "probe"
OUTPUTS = "outputs"


@dataclass(frozen=True)
class RawLayout:
    """How a value lies in a raw file."""

    dtype: str | None
    """None for a value that is no tensor."""
    shape: tuple[int, ...] = ()
    dim_order: tuple[int, ...] = ()
    value: Any = None


@dataclass(frozen=True)
class PackedSample:
    inputs: list[RawLayout]
    digests: list[str]
    """Of the inputs' files."""
    outputs: int
    """An index into the manifest's `layouts`."""


@dataclass
class ProbeManifest(ProbeKit):
    """The probed program returns its own outputs, the probes, and what `stamping` adds."""

    fingerprint: str
    stamp: str
    data: str | None
    """The file of weights that both programs need."""
    own_outputs: int
    has_state: bool
    calls: list[PackedSample]
    layouts: list[list[RawLayout]]
    """Of the own outputs and the probes."""
    plan: ProbePlan
    unmatched: list[str]
    data_samples: list[int] = field(default_factory=list)
    """Which of the data's samples the calls are, unless they are a plain spread."""
    exposed: list[str] = field(default_factory=list)
    """Tensors inside closed delegates. The probed program returns them after its own outputs."""

    @property
    def first_witness(self) -> int:
        return self.own_outputs + len(self.exposed) + len(self.plan.probes)


def read_manifest(folder: Path) -> ProbeManifest:
    path = folder / f"{COMMAND}.json"
    if not path.is_file():
        raise InputError(
            f"There is no {path}. Name the folder that numgap probe wrote, with the device's "
            f"files in its {OUTPUTS} folder."
        )
    try:
        document = read_json(path)
        if document["format"] != FORMAT:
            raise InputError(
                f"{path} has the format {document['format']!r}, and this numgap reads {FORMAT}. "
                "Use the numgap that wrote it, or probe again."
            )
        manifest = strict_json.structure(document, ProbeManifest)
        counts = {len(manifest.layouts[call.outputs]) for call in manifest.calls}
        if counts != {manifest.first_witness}:
            raise ValueError("its outputs are not its probes")
        return manifest
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(
            f"{path} cannot be read ({summarize(error)}). Copy it again, or probe again."
        ) from error
