"""A config's sections, each as a selector and a flat list of what to do with which tensor."""

from __future__ import annotations

import dataclasses
import difflib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from numgap.errors import InputError, NumgapError, summarize
from numgap.storage.yaml_document import (
    ConfigError,
    Word,
    advice,
    choice,
    keyed,
    listed,
    plain,
    read_sections,
)
from numgap.training.config import schedule
from numgap.training.config.parameters import Entries, arguments_for, construct, typed
from numgap.training.config.schedule import Schedule, read_schedule
from numgap.training.config.selector import Selector, read_selector
from numgap.training.features.catalogue import Catalogue
from numgap.training.features.statistics import LogTensorStats
from numgap.training.plan import POOLINGS, Feature, Use
from numgap.training.recipes import CastRecipe, read_recipe
from numgap.training.vocabulary import GEMMS, INSPECTED, OPERANDS

_NAMESPACE = "transformer_engine"
_SELECTING = ("tensors", "tensors_struct", "gemms", "gemms_struct")
_DEFAULT_STATS = ["min", "max", "mean", "std", "l2_norm", "cur_amax", "dynamic_range"]
_DEFAULT_SCHEDULES = (Schedule(1, ((0, 99),)), Schedule(20, ((100, math.inf),)))


@dataclass(frozen=True)
class Section:
    name: Word
    selector: Selector
    uses: list[Use]


@dataclass
class Config:
    sections: list[Section] = field(default_factory=list)
    recipe: CastRecipe | None = None
    is_default: bool = False

    def inspects_at(self, step: int) -> bool:
        """Depends on no layer, so that every rank gives the same answer."""
        return any(
            step in use.schedule and use.kind._defines("inspect")
            for section in self.sections
            for use in section.uses
        )


def read_config(source: object, catalogue: Catalogue) -> Config:
    config = Config()
    has_sections = False
    for name, body in ({} if source is None else read_sections(source)).items():
        if name == "recipe" and not (isinstance(body, dict) and "enabled" in body):
            config.recipe = read_recipe(body, name)
            continue
        has_sections = True
        entries = keyed(body, name)
        if _is_enabled(entries, name):
            config.sections.append(_section(name, entries, catalogue))
    if not has_sections and (source is None or config.recipe):
        return Config([_default_section()], config.recipe, is_default=True)
    if not config.sections:
        origin = "The config" if isinstance(source, Mapping) else source
        raise InputError(f"{origin} has no enabled section. Set `enabled: true` in one.")
    return config


def _default_section() -> Section:
    key = Word("LogTensorStats")
    uses = [
        Use(key, LogTensorStats, {"stats": _DEFAULT_STATS}, steps, tensor)
        for tensor in OPERANDS
        for steps in _DEFAULT_SCHEDULES
    ]
    return Section(Word("default"), Selector(key), uses)


def _is_enabled(entries: dict[str, tuple[Word, Any]], owner: Word) -> bool:
    if "enabled" not in entries:
        if near := difflib.get_close_matches("enabled", entries, 1, 0.75):
            key = entries[near[0]][0]
            raise ConfigError(key, f"Unknown key {key!r}. Did you mean 'enabled'?")
        raise ConfigError(owner, f"{owner!r} needs `enabled: true` or `enabled: false`. Add it.")
    key, value = entries.pop("enabled")
    return typed(value, bool, key)


def _section(name: Word, entries: dict[str, tuple[Word, Any]], catalogue: Catalogue) -> Section:
    uses: list[Use] = []
    for key, body in entries.values():
        if key == _NAMESPACE:
            for inner, settings in keyed(body, key).values():
                uses += _feature(inner, settings, catalogue, is_base=False)
        elif key != "layers":
            uses += _feature(key, body, catalogue, is_base=True)
    if "layers" not in entries:
        raise ConfigError(name, f"The section {name!r} needs `layers`. Add it.")
    key, body = entries["layers"]
    return Section(name, read_selector(body, key), uses)


def _feature(key: Word, body: Any, catalogue: Catalogue, *, is_base: bool) -> list[Use]:
    kind = catalogue.find(key)
    if kind is None:
        hint = advice(key, [*catalogue.names(), *(["layers", _NAMESPACE] if is_base else [])])
        raise ConfigError(
            key, f"Unknown feature {key!r}. {hint} For one of your own, give `feature_dirs`."
        )
    entries = keyed(body, key)
    if not _is_enabled(entries, key):
        return []
    for how in kind.pooling.values():
        if how not in POOLINGS:
            raise ConfigError(key, f"{key} has the pooling {how!r}. {advice(how, POOLINGS)}")
    if not kind._takes_gemms:
        arguments_for(kind, entries, key)
    reader = _UseReader(key, kind, is_base and kind is LogTensorStats)
    uses = [*reader.inspecting(entries), *reader.acting(entries)]
    if not any(use.tensor or not kind._defines("modify") for use in uses):
        raise ConfigError(key, reader.why_nothing())
    return uses


class _UseReader:
    def __init__(self, key: Word, kind: type[Feature], is_base_logger: bool) -> None:
        self._key, self._kind, self._is_base_logger = key, kind, is_base_logger

    def inspecting(self, entries: Entries) -> Iterator[Use]:
        if not self._kind._defines("inspect"):
            return
        # Inspection ignores GEMMs, but its tensors may be listed under them.
        scopes = [entries, *self._picked(entries, "gemm").values()]
        picked: dict[str, Entries] = {}
        for scope in scopes:
            picked |= {k: v for k, v in self._picked(scope, "tensor").items() if k not in picked}
        for tensor, scope in picked.items():
            yield self._use(scope, tensor, None)

    def acting(self, entries: Entries) -> Iterator[Use]:
        modifies = self._kind._defines("modify")
        if not modifies and not self._kind._defines("_allows_quantization"):
            return
        listed_gemms = self._picked(entries, "gemm")
        for gemm, scope in (listed_gemms or dict.fromkeys(GEMMS, entries)).items():
            if not modifies:
                yield self._use(scope, None, gemm)
                continue
            tensors = self._picked(scope, "tensor") or dict.fromkeys(GEMMS[gemm].operands, scope)
            uses = [self._use(settings, tensor, gemm) for tensor, settings in tensors.items()]
            own = [use for use in uses if use.tensor in GEMMS[gemm].tensors]
            yield from own
            if not own and listed_gemms and self._kind._defines("_allows_quantization"):
                yield dataclasses.replace(uses[0], tensor=None)

    def why_nothing(self) -> str:
        if self._kind._defines("modify"):
            pairs = "; ".join(f"{name} has {', '.join(g.tensors)}" for name, g in GEMMS.items())
            return f"None of the tensors of {self._key} belongs to its GEMMs: {pairs}."
        if self._kind._defines("inspect"):
            return f"{self._key} names no tensors. Add a list such as `tensors: [activation]`."
        return f"{self._key} does nothing. Give the class an `inspect` or a `modify` method."

    def _picked(self, entries: Entries, what: str) -> dict[str, Entries]:
        """Returns each GEMM or tensor that is listed, with the settings that hold for it."""
        picked: dict[str, Entries] = {}
        shared = {k: v for k, v in entries.items() if k not in (f"{what}s", f"{what}s_struct")}
        if f"{what}s_struct" in entries:
            key, items = entries[f"{what}s_struct"]
            for own in (keyed(item, key) for item in listed(items, key)):
                if what not in own:
                    place = next((word for word, _ in own.values()), key)
                    raise ConfigError(place, f"Each entry of {key!r} needs `{what}: NAME`. Add it.")
                name = self._name(what, *own.pop(what))
                # A GEMM's own list of tensors replaces the enclosing one, of either form.
                replaced = _SELECTING if {*own} & {*_SELECTING} else ()
                outer = {k: v for k, v in shared.items() if k not in replaced}
                picked.setdefault(name, outer | own)
        if f"{what}s" in entries:
            key, names = entries[f"{what}s"]
            for name in listed(names, key):
                picked.setdefault(self._name(what, key, name), shared)
        return picked

    def _name(self, what: str, key: Word, name: Any) -> str:
        if what == "gemm":
            return choice(name, GEMMS, "GEMM", key)
        is_own_name = not difflib.get_close_matches(str(name).lower(), INSPECTED, 1, 0.7)
        if self._is_base_logger and is_own_name:
            return str(name)
        tensor = choice(name, INSPECTED, "tensor", key)
        if tensor not in self._kind._tensors:
            valid = ", ".join(self._kind._tensors)
            raise ConfigError(name, f"{self._key} cannot take {tensor!r}. Choose from {valid}.")
        return tensor

    def _use(self, entries: Entries, tensor: str | None, gemm: str | None) -> Use:
        kind = self._kind
        timing = schedule.KEYS if kind._is_scheduled else ()
        selecting = _SELECTING if tensor else ("gemms", "gemms_struct")
        own = {k: v for k, v in entries.items() if k not in (*selecting, *timing)}
        steps = Schedule()
        if timing:
            steps = read_schedule(entries, lists_exclude_end=self._is_base_logger)
        try:
            arguments = arguments_for(kind, own, self._key, (*selecting, *timing))
            construct(kind, arguments)
        except NumgapError:
            raise
        except Exception as error:
            reason = str(error) if isinstance(error, ValueError) else summarize(error)
            raise ConfigError(self._key, f"{self._key} cannot be set up: {reason}") from error
        return Use(self._key, kind, plain(arguments), steps, tensor, gemm)
