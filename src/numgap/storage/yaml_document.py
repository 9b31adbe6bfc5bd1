"""Reads YAML or a dict into values that remember where they were written."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from numgap.errors import InputError, summarize
from numgap.storage.limits import YAML, read_within

_MAX_VALUES = 100_000
_MAX_DEPTH = 20


class Word(str):
    """A key or a text."""

    where: str = ""


class ConfigError(InputError):
    def __init__(self, place: object, message: str) -> None:
        where = getattr(place, "where", "")
        super().__init__(f"{where}: {message}" if where else message)


def advice(word: object, valid: Iterable[str]) -> str:
    """Returns the nearest valid name, or else a few of them."""
    names = list(dict.fromkeys(map(str, valid)))
    by_lower = {name.lower(): name for name in names}
    if near := difflib.get_close_matches(str(word).lower(), by_lower, 1):
        return f"Did you mean {by_lower[near[0]]!r}?"
    more = ", ..." if len(names) > 16 else ""
    return f"Choose from {', '.join(names[:16])}{more}." if names else "Remove it."


def choice(word: object, valid: Iterable[str], kind: str, key: object = None) -> str:
    """Returns the valid name that equals `word` in any letter case."""
    names = list(valid)
    if word in names:
        return names[names.index(str(word))]
    for name in names:
        if isinstance(word, str) and name.lower() == word.strip().lower():
            return name
    place = word if isinstance(word, Word) else key
    raise ConfigError(place, f"Unknown {kind} {word!r}. {advice(word, names)}")


def keyed(value: Any, key: object) -> dict[str, tuple[Word, Any]]:
    """Returns a mapping's entries, each with its key as it was written."""
    if not isinstance(value, dict):
        raise ConfigError(key, f"{key!r} must hold `key: value` lines, not {value!r}.")
    return {str(name): (name, item) for name, item in value.items()}


def listed(value: Any, key: object) -> list[Any]:
    """One value stands for a list of one."""
    if value is None or value == []:
        raise ConfigError(key, f"{key!r} is empty. List at least one value, or remove it.")
    return value if isinstance(value, list) else [value]


def plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    return str(value) if isinstance(value, Word) else value


def read_sections(source: object) -> dict[Word, Any]:
    if isinstance(source, Mapping):
        return located(source, "config")
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"The config is of type {type(source).__name__}. Give a YAML file's path or a dict."
        )
    path = Path(source).expanduser()
    document = read_file(path, "config", "Give a YAML file's path or a dict.")
    if not isinstance(document, dict):
        raise InputError(f"{path} holds no sections. See docs/reference/watch.md for an example.")
    return document


def read_file(path: Path, kind: str, next_step: str) -> Any:
    try:
        loader = _Loader(read_within(path, YAML))
        root = loader.get_single_node()
        return None if root is None else _NodeReader(loader, path).build(root, 0)
    except OSError as error:
        raise InputError(f"Cannot read the {kind} {path}: {error.strerror}. {next_step}") from error
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply. {next_step}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(_syntax_message(path, error)) from error


def located(value: Any, where: str, depth: int = 0) -> Any:
    if depth > _MAX_DEPTH:
        raise InputError(f"{where} is nested too deeply. Does it contain itself?")
    if isinstance(value, Mapping):
        places = {key: f"{where}[{key!r}]" for key in value}
        return {
            _word(key, place): located(value[key], place, depth + 1)
            for key, place in places.items()
        }
    if isinstance(value, list | tuple | range | set):
        return [located(item, f"{where}[{n}]", depth + 1) for n, item in enumerate(value)]
    return _word(value, where) if type(value) is str else value


def _word(text: object, where: str) -> Word:
    word = Word(text)
    word.where = where
    return word


def _syntax_message(path: Path, error: Exception) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return f"{path} is not YAML text ({summarize(error)}). Save it as UTF-8."
    hint = "Check the indentation, and quote text that has special characters."
    mark = error.problem_mark
    if (mark.buffer or "").startswith("\t", mark.pointer):
        hint = "Use spaces, not tabs."
    return f"{path}:{mark.line + 1}: This is not valid YAML: {error.problem}. {hint}"


class _Loader(yaml.SafeLoader):
    pass


# YAML 1.1 would read 1e-3 as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+0123456789."),
)


class _NodeReader:
    def __init__(self, loader: _Loader, path: Path) -> None:
        self._loader, self._path = loader, path
        self._count = 0
        self._checked: set[yaml.Node] = set()

    def build(self, node: yaml.Node, depth: int) -> Any:
        self._count += 1
        if depth > _MAX_DEPTH or self._count > _MAX_VALUES:
            raise ConfigError(
                self._word("", node), "The file is too deep or too large. Check its aliases."
            )
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            self._refuse_repeats(node)
            self._loader.flatten_mapping(node)
            return {self._word(k.value, k): self.build(v, depth + 1) for k, v in node.value}
        value = self._loader.construct_object(node)
        return self._word(value, node) if isinstance(value, str) else value

    def _refuse_repeats(self, node: yaml.MappingNode) -> None:
        # Once flattened, a mapping repeats the keys that it overrides.
        if node in self._checked:
            return
        self._checked.add(node)
        seen = set()
        for key, _ in node.value:
            word = self._word(key.value, key)
            if word in seen and word != "<<":
                raise ConfigError(word, f"{word!r} is given twice. Remove or rename one.")
            seen.add(word)

    def _word(self, text: object, node: yaml.Node) -> Word:
        return _word(text, f"{self._path}:{node.start_mark.line + 1}")
