"""Parses the subset of the FlatBuffers schema language that ExecuTorch's formats use."""

import re
from dataclasses import dataclass, field
from pathlib import Path

# The `struct` code of each scalar type.
SCALARS = {
    "bool": "?",
    "byte": "b",
    "int8": "b",
    "ubyte": "B",
    "uint8": "B",
    "short": "h",
    "int16": "h",
    "ushort": "H",
    "uint16": "H",
    "int": "i",
    "int32": "i",
    "uint": "I",
    "uint32": "I",
    "long": "q",
    "int64": "q",
    "ulong": "Q",
    "uint64": "Q",
    "float": "f",
    "float32": "f",
    "double": "d",
    "float64": "d",
}

_DECLARATION = re.compile(r"\b(table|enum|union|struct)\s+(\w+)\s*(?::\s*(\w+))?[^{]*\{([^}]*)\}")
_FIELD = re.compile(
    r"(\w+)\s*:\s*(\[?)\s*([\w.]+)\s*\]?\s*(?:=\s*([^\s(]+))?\s*(?:\((.*)\))?", re.S
)


class FormatError(ValueError):
    """A buffer or a schema is not what its format promises."""


@dataclass(frozen=True)
class Field:
    name: str
    slot: int
    """Index in the table's vtable. A union's tag is in the slot before."""
    type: str
    is_vector: bool
    default: str | None
    alignment: int


@dataclass
class Schema:
    tables: dict[str, dict[str, Field]] = field(default_factory=dict)
    enums: dict[str, dict[str, int]] = field(default_factory=dict)
    unions: dict[str, list[tuple[str, str]]] = field(default_factory=dict)
    """Each union's members as (name, table). A member's tag is its index plus one."""
    scalars: dict[str, str] = field(default_factory=lambda: dict(SCALARS))
    """The `struct` code of every scalar and enum type."""
    root: str = ""
    identifier: bytes = b""

    def default_of(self, member: Field) -> float:
        named = {"false": 0, "true": 1} | self.enums.get(member.type, {})
        text = member.default or "0"
        if text in named:
            return named[text]
        return float(text) if self.scalars[member.type] in "fd" else int(text, 0)


def read_schema(path: Path) -> Schema:
    """Parse a `.fbs` file together with the files that it includes."""
    return parse_schema(_with_includes(path))


def parse_schema(text: str) -> Schema:
    text = _without_comments(text)
    schema = Schema()
    declarations = _DECLARATION.findall(text)
    for keyword, name, underlying, body in declarations:
        if keyword == "enum":
            schema.enums[name] = _enum_values(body)
            schema.scalars[name] = SCALARS[underlying]
        elif keyword == "union":
            members = [item.split(":") for item in _items(body, ",")]
            schema.unions[name] = [(parts[0].strip(), parts[-1].strip()) for parts in members]
        elif keyword == "struct":
            raise FormatError(f"the schema declares the struct {name}; structs are not supported")
    # Tables come last: a field's slot depends on which earlier fields are unions.
    for keyword, name, _, body in declarations:
        if keyword == "table":
            schema.tables[name] = _table_fields(body, schema)
    if roots := re.findall(r"\broot_type\s+(\w+)", text):
        schema.root = roots[-1]
    if identifiers := re.findall(r'\bfile_identifier\s+"(.{4})"', text):
        schema.identifier = identifiers[-1].encode()
    return schema


def _with_includes(path: Path) -> str:
    text = _without_comments(path.read_text(encoding="utf-8"))
    included = re.findall(r'\binclude\s+"([^"]+)"', text)
    return "\n".join([*(_with_includes(path.parent / name) for name in included), text])


def _without_comments(text: str) -> str:
    return re.sub(r"//[^\n]*|/\*.*?\*/", "", text, flags=re.S)


def _items(body: str, separator: str) -> list[str]:
    return [item.strip() for item in body.split(separator) if item.strip()]


def _enum_values(body: str) -> dict[str, int]:
    values, number = {}, -1
    for item in _items(body, ","):
        name, _, given = item.partition("=")
        number = int(given, 0) if given else number + 1
        values[name.strip()] = number
    return values


def _table_fields(body: str, schema: Schema) -> dict[str, Field]:
    fields, slot = {}, 0
    for item in _items(body, ";"):
        match = _FIELD.fullmatch(item)
        if match is None or re.search(r"\bid\s*:", match[5] or ""):
            raise FormatError(f"cannot parse the schema field {item!r}")
        name, bracket, qualified_type, default, attributes = match.groups()
        type_name = qualified_type.rpartition(".")[2]
        slot += type_name in schema.unions
        forced = re.search(r"force_align\s*:\s*(\d+)", attributes or "")
        alignment = int(forced[1]) if forced else 1
        fields[name] = Field(name, slot, type_name, bool(bracket), default, alignment)
        slot += 1
    return fields
