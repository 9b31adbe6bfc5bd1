"""The plan of probes in a build's folder."""

import json
from pathlib import Path

from numgap.results import strict_json
from numgap.targets.executorch.probing.instrument import ProbePlan

_PLAN = "probes.json"


def load_plan(folder: Path) -> ProbePlan:
    return strict_json.structure(json.loads((folder / _PLAN).read_bytes()), ProbePlan)


def store_plan(folder: Path, plan: ProbePlan) -> None:
    # A new file, since the old one may be linked to the cache's.
    (folder / _PLAN).unlink(missing_ok=True)
    (folder / _PLAN).write_text(strict_json.dumps(plan), encoding="utf-8")
