"""Reads and writes `recipe.yaml`, and the file of tensors beside it."""

from __future__ import annotations

import hashlib
import os
import re
from pathlib import Path
from typing import Any, get_args

import yaml

from numgap.errors import InputError, summarize
from numgap.results.recipe import CARRIED, Action, Address, Change, Recipe, Side
from numgap.results.strict_json import other_format
from numgap.storage.yaml_document import ConfigError, Word, choice, keyed, listed, read_file

NAME, TENSORS = "recipe.yaml", "recipe.safetensors"

# A recipe without tensors keeps format 1, which every release reads.
_FORMATS = (1, 2)
_HEADER = "# Apply this recipe with numgap.apply_recipe, or with numgap compare --recipe.\n"
_HEAD_KEYS = ("target", "quantize", "autocast", "parameters", "samples", "hold_out", "weights")
_KEYS = ("format", *_HEAD_KEYS, "checksum", "changes")
_CHANGE_KEYS = ("module", "action", "ops", "tensor", "percentile", "tensors", "reason")
_LABEL = re.compile(r"(?:aten\.)?([^\s/]+)(?:\s+(\d{1,9})\s*/\s*(\d{1,9}))?")


def as_recipe(given: object) -> Recipe | None:
    """Takes a recipe, its file or the folder that holds that file."""
    if given is None or isinstance(given, Recipe):
        return given
    if not isinstance(given, str | os.PathLike):
        raise InputError(
            f"The recipe is of type {type(given).__name__}. Give the path of a {NAME}, or the "
            "`recipe` of what numgap.fix returns."
        )
    path = Path(given).expanduser()
    return _read(path / NAME if path.is_dir() else path)


def files_of(recipe: Recipe) -> dict[str, bytes]:
    """Returns the recipe's files, by name."""
    arrays = {
        _tensor_key(change.ops[0], change.action, name): array
        for change in recipe.changes
        for name, array in change.tensors.items()
    }
    files = {}
    head = {"format": _FORMATS[bool(arrays)]} | {key: getattr(recipe, key) for key in _HEAD_KEYS}
    if arrays:
        import safetensors.numpy

        files[TENSORS] = safetensors.numpy.save(arrays)
        head["checksum"] = hashlib.sha256(files[TENSORS]).hexdigest()
    changes = [
        {key: value for key, value in _fields(change).items() if value or key == "module"}
        for change in recipe.changes
    ]
    given = {key: value for key, value in head.items() if value is not None and value is not False}
    text = yaml.dump(
        given | {"changes": changes},
        Dumper=_Dumper,
        sort_keys=False,
        allow_unicode=True,
        width=1000,
    )
    return {NAME: (_HEADER + text).encode(), **files}


def _fields(change: Change) -> dict[str, Any]:
    labels = tuple(address.label for address in change.ops)
    named = {"ops": labels, "tensors": tuple(change.tensors)}
    return {key: getattr(change, key) for key in _CHANGE_KEYS} | named


def _tensor_key(address: Address, action: Action, name: str) -> str:
    return f"{address.module}:{address.label}:{action}:{name}"


class _Dumper(yaml.SafeDumper):
    pass


def _text(dumper: yaml.SafeDumper, text: str) -> yaml.Node:
    # Unquoted, a module named 1e3 would come back as a number.
    is_safe = text.isprintable() and not re.match(r"[-+.\d]", text)
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, None if is_safe else '"')


_Dumper.add_representer(str, _text)
_Dumper.add_representer(
    tuple, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, True)
)


def _read(path: Path) -> Recipe:
    document = read_file(path, "recipe", f"Give the {NAME} that numgap fix wrote.")
    if not isinstance(document, dict) or "format" not in document:
        raise InputError(f"{path} is no recipe: it has no format. Give one that numgap fix wrote.")
    if str(document["format"]) not in map(str, _FORMATS):
        raise other_format(path, document["format"], _FORMATS[-1])
    start = next(iter(document))
    fields = _Fields(document, _KEYS, start)
    key, changes = fields.entry("changes")
    checksum = fields.optional("checksum", str)
    arrays = _read_tensors(path.with_name(TENSORS), checksum) if checksum else {}
    entries = listed(changes, key) if changes else ()
    return Recipe(
        target=str(fields.required("target", str)),
        changes=tuple(_change(entry, key, arrays) for entry in entries),
        quantize=(scheme := fields.optional("quantize", str)) and str(scheme),
        autocast=bool(fields.optional("autocast", bool)),
        parameters=fields.number("parameters", int, 0, 2**63),
        hold_out=fields.number("hold_out", int, 2, 2**63),
        samples=fields.number("samples", int, 1, 2**63),
        weights=(weights := fields.optional("weights", str)) and str(weights),
    )


def _read_tensors(path: Path, checksum: str) -> dict[str, Any]:
    import safetensors.numpy

    advice = f"Keep the {TENSORS} that numgap fix wrote beside its recipe."
    try:
        data = path.read_bytes()
        if hashlib.sha256(data).hexdigest() != checksum:
            raise InputError(f"{path} is damaged, or belongs to another recipe. {advice}")
        return safetensors.numpy.load(data)
    except (OSError, KeyError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot read {path} ({summarize(error)}). {advice}") from error


def _change(entry: Any, parent: Word, arrays: dict[str, Any]) -> Change:
    place = next(iter(keyed(entry, parent).values()), (parent,))[0]
    fields = _Fields(entry, _CHANGE_KEYS, place)
    key, given = fields.entry("module")
    # YAML reads the module 0.10 as the number 0.1.
    if type(given) not in (Word, int, type(None)):
        raise ConfigError(key, "Put the module's name in quotes.")
    module = "" if given is None else str(given)
    action: Any = choice(fields.required("action", str), get_args(Action), "action")
    tensor: Any = None
    percentile = None
    if action == "set_range":
        tensor = choice(fields.required("tensor", str), get_args(Side), "tensor")
        fields.entry("percentile")
        percentile = fields.number("percentile", float, 50, 100) or 100.0
    ops: tuple[Address, ...] = ()
    if action != "run_eagerly":
        key, labels = fields.entry("ops")
        ops = tuple(_address(module, label, key) for label in listed(labels, key))
    reason = str(fields.optional("reason", object) or "")
    tensors = {}
    if action in CARRIED:
        key, names = fields.entry("tensors")
        for name in (choice(each, CARRIED[action], "tensor") for each in _words(names, key)):
            if len(ops) != 1 or (stored := _tensor_key(ops[0], action, name)) not in arrays:
                raise ConfigError(
                    key, f"{TENSORS} has no `{name}` for this change. Remove the change."
                )
            tensors[name] = arrays[stored]
    fields.refuse_unread(action)
    return Change(module, action, ops, tensor, percentile, reason, tensors)


def _words(given: Any, key: Word) -> list[Word]:
    words = listed(given, key)
    if not words or not all(isinstance(word, Word) for word in words):
        raise ConfigError(key, f"`{key}` is {given!r}. Give a list of names.")
    return words


def _address(module: str, label: Any, key: Word) -> Address:
    found = _LABEL.fullmatch(label.strip()) if isinstance(label, str) else None
    nth, count = (int(found[group] or 1) for group in (2, 3)) if found else (0, 0)
    if not found or not 1 <= nth <= count:
        raise ConfigError(
            key, f"{label!r} names no operator. Write `add`, or `add 2/3` for the second of three."
        )
    return Address(module, found[1], nth, count)


class _Fields:
    def __init__(self, mapping: dict[Word, Any], known: tuple[str, ...], place: Word) -> None:
        self._entries = {choice(key, known, "key"): (key, value) for key, value in mapping.items()}
        self._place = place
        self._read: set[str] = set()

    def entry(self, name: str) -> tuple[Word, Any]:
        if name not in self._entries:
            raise ConfigError(self._place, f"`{name}` is missing. Add it.")
        self._read.add(name)
        return self._entries[name]

    def required(self, name: str, kind: type) -> Any:
        key, value = self.entry(name)
        if not isinstance(value, kind):
            wanted = "true or false" if kind is bool else "a name"
            raise ConfigError(key, f"`{name}` is {value!r}. Give {wanted}.")
        return value

    def optional(self, name: str, kind: type) -> Any:
        is_given = name in self._entries and self.entry(name)[1] is not None
        return self.required(name, kind) if is_given else None

    def number(self, name: str, kind: type, lowest: float, highest: float) -> Any:
        if (given := self.optional(name, object)) is None:
            return None
        try:
            value = kind(str(given))
        except ValueError:
            value = None
        if value is None or not lowest <= value <= highest:
            wanted = f"a whole number from {lowest}"
            wanted = wanted if kind is int else f"a number from {lowest} to {highest}"
            raise ConfigError(self.entry(name)[0], f"`{name}` is {given!r}. Give {wanted}.")
        return value

    def refuse_unread(self, action: str) -> None:
        for name, (key, _) in self._entries.items():
            if name not in self._read:
                raise ConfigError(key, f"`{name}` is not for {action}. Remove it.")
