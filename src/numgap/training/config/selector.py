"""A section's `layers`: which layers it applies to."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from numgap.storage.yaml_document import ConfigError, Word, advice, choice, keyed, listed
from numgap.training.config.parameters import typed
from numgap.training.layers import Layer

_KEYS = (
    "exact_layer_names",
    "layer_name_regex_pattern",
    "layer_types",
    "layer_numbers",
    "layer_classes",
)
_NUMBER = re.compile(r"(?<!fc)(?<!\d)\d+")


@dataclass(frozen=True)
class Selector:
    key: Word
    exact: list[str] | None = None
    pattern: re.Pattern[str] | None = None
    fragments: list[str] | None = None
    numbers: list[range] | None = None
    classes: list[str | type] | None = None

    def pick(self, layers: Sequence[Layer]) -> list[Layer]:
        pool = [layer for layer in layers if self._has_class(layer)]
        if self.exact is not None:
            by_name = {layer.engine_name: layer for layer in pool} | {x.name: x for x in pool}
            names = {by_name[name].name for name in self.exact if name in by_name}
            # A layer whose parent takes its weight stands twice.
            picked = [layer for layer in pool if layer.name in names]
        elif self.pattern is not None:
            picked = self._matching(pool, self.pattern.search, self.pattern.pattern)
        else:
            patterns = [re.compile(re.escape(text)) for text in self.fragments or [""]]
            picked = [x for p in patterns for x in self._matching(pool, p.search, p.pattern)]
            picked = [layer for layer in picked if self._has_number(layer)]
        chosen = set(map(id, picked))
        return [layer for layer in layers if id(layer) in chosen]

    def misses(self, layers: Sequence[Layer]) -> list[ConfigError]:
        """Returns the names and classes that no layer has."""
        names = [layer.name for layer in layers]
        known = {*names, *(layer.engine_name for layer in layers)}
        classes = [kind.__name__ for layer in layers for kind in layer.classes]
        parts = [part for name in names for part in name.split(".") if part and not part.isdigit()]
        return [
            *(
                ConfigError(name, f"No layer is named {name!r}. {advice(name, names)}")
                for name in self.exact or ()
                if name not in known
            ),
            *(
                ConfigError(kind, f"No layer is of the class {kind!r}. {advice(kind, classes)}")
                for kind in self.classes or ()
                if isinstance(kind, str) and not any(_is_a(layer, kind) for layer in layers)
            ),
            *(
                ConfigError(text, f"No layer's name contains {text!r}. {advice(text, parts)}")
                for text in self.fragments or ()
                if not any(text in name for name in known)
            ),
        ]

    def _matching(
        self, pool: list[Layer], matches: Callable[[str], Any], spelled: str
    ) -> list[Layer]:
        found = [layer for layer in pool if matches(layer.name)]
        found = found or [layer for layer in pool if matches(layer.engine_name)]
        with_gemms = [layer for layer in found if layer.has_gemms]
        if self.classes is not None or not with_gemms:
            return found
        # In Transformer Engine a name selects only linear layers. Another module has to be meant.
        words = set(re.findall(r"\w+", re.sub(r"\\\w", " ", spelled)))
        return with_gemms + [
            layer
            for layer in found
            if (last := layer.name.rpartition(".")[2]) in words
            and not last.isdigit()
            and not any(f"{x.name}.".startswith(f"{layer.name}.") for x in with_gemms)
        ]

    def _has_class(self, layer: Layer) -> bool:
        return self.classes is None or any(_is_a(layer, kind) for kind in self.classes)

    def _has_number(self, layer: Layer) -> bool:
        number = _number_of(layer)
        return self.numbers is None or any(number in span for span in self.numbers)


def read_selector(value: Any, key: Word) -> Selector:
    entries = {choice(k, _KEYS, "selector"): (k, v) for k, v in keyed(value, key).values()}
    if not entries:
        raise ConfigError(key, f"'layers' is empty. Give one of {', '.join(_KEYS)}.")
    classes = _classes(*entries["layer_classes"]) if "layer_classes" in entries else None
    if "exact_layer_names" in entries:
        return Selector(key, exact=_texts(*entries["exact_layer_names"]), classes=classes)
    if "layer_name_regex_pattern" in entries:
        pattern = _pattern(*entries["layer_name_regex_pattern"])
        return Selector(key, pattern=pattern, classes=classes)
    texts = _texts(*entries["layer_types"]) if "layer_types" in entries else ["all"]
    numbers = _numbers(*entries["layer_numbers"]) if "layer_numbers" in entries else None
    return Selector(
        key, fragments=None if "all" in texts else texts, numbers=numbers, classes=classes
    )


def _texts(key: Word, value: Any) -> list[str]:
    # A Sequential's children are named by numbers.
    return [str(x) if type(x) is int else typed(x, str, key) for x in listed(value, key)]


def _classes(key: Word, value: Any) -> list[str | type]:
    return [x if isinstance(x, type) else typed(x, str, key) for x in listed(value, key)]


def _pattern(key: Word, value: Any) -> re.Pattern[str]:
    try:
        return re.compile(str(value if type(value) is int else typed(value, str, key)))
    except re.error as error:
        raise ConfigError(
            key, f"{value!r} is not a regular expression: {error}. For any name, write '.*'."
        ) from error


def _numbers(key: Word, value: Any) -> list[range] | None:
    spans = []
    for item in listed(value, key):
        if str(item).lower() == "all":
            return None
        match = re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", str(item))
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not span:
            raise ConfigError(key, f"{item!r} is not a layer number. Write 3, '4-7' or all.")
        spans.append(span)
    return spans


def _is_a(layer: Layer, wanted: str | type) -> bool:
    if isinstance(wanted, type):
        return wanted in layer.classes
    *packages, name = wanted.split(".")
    return any(
        kind.__name__ == name and set(packages) <= set(kind.__module__.split("."))
        for kind in layer.classes
    )


def _number_of(layer: Layer) -> int | None:
    """Returns its place in the outermost list of layers, or else the only number in its name."""
    places = [part for part in layer.engine_name.split(".") if part.isdecimal()]
    numbers = places[:1] or _NUMBER.findall(layer.engine_name)
    return int(numbers[0]) if len(numbers) == 1 else None
