"""A few natural samples of each kind. Random inputs do not have the outliers that real ones do."""

from __future__ import annotations

import importlib.util
from pathlib import Path

from numgap.errors import require
from numgap.loading.data.records import DataKind, DataRecord, Raw

_SENTENCES = (
    "The film starts slowly, but by the end I had forgotten to eat my popcorn.",
    "Nobody should pay $40 for a cold meal and two hours of waiting.",
    "Dr. Okafor moved the meeting to Tuesday, 3 March, because the bridge was closed.",
    "Why does bread go stale faster in the fridge?",
)
_PROMPTS = (
    "The harbour was quiet that morning, and the only boat to leave was",
    "To make a good cup of tea, first",
)


def samples(kind: DataKind) -> list[DataRecord]:
    return {"texts": sentences, "images": photographs, "sounds": utterances}[kind]()


def sentences() -> list[DataRecord]:
    return [Raw(f"built-in sentence {n}", text) for n, text in enumerate(_SENTENCES)]


def prompts() -> list[DataRecord]:
    return [Raw(f"built-in prompt {n}", text) for n, text in enumerate(_PROMPTS)]


def photographs() -> list[DataRecord]:
    """Returns scikit-learn's two photographs, by danielbuechele and vultilion (CC BY 2.0)."""
    require("sklearn", extra="hf", purpose="The built-in photographs")
    spec = importlib.util.find_spec("sklearn")
    assert spec is not None and spec.origin is not None
    folder = Path(spec.origin).parent / "datasets" / "images"
    return [Raw(f"built-in {path.name}", path) for path in sorted(folder.glob("*.jpg"))]


def utterances() -> list[DataRecord]:
    """Returns speech from Piper's voice that was trained on LJ Speech, which is in the public
    domain.
    """
    paths = sorted(Path(__file__).parent.glob("*.wav"))
    return [Raw(f"built-in {path.name}", path) for path in paths]
