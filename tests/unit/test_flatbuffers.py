import math
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from numgap.formats.executorch.schemas import program_schema, xnnpack_schema
from numgap.formats.flatbuffers import flatbuffer
from numgap.formats.flatbuffers.flatbuffer import Variant, new
from numgap.formats.flatbuffers.schema import FormatError, parse_schema

SCHEMA = parse_schema("""
    file_identifier "TEST";
    enum Mood : short { calm = -1, cross, /* a gap */ glad = 7 }
    table Leaf { weight: float = 0.5; }  // trailing words; with a semicolon
    table Note { text: string; }
    union Part { Leaf, Memo: Note }
    table Root {
        part: Part;
        mood: Mood = glad;
        sizes: [long];
        data: [ubyte] (force_align: 16);
        leaves: [Leaf];
    }
    root_type Root;
""")

floats = st.floats(width=32, allow_nan=False)
roots = st.fixed_dictionaries(
    {
        "text": st.text(),
        "sizes": st.lists(st.integers(-(2**63), 2**63 - 1), max_size=5),
        "data": st.binary(max_size=40),
        "weights": st.lists(floats, max_size=4),
    }
)


def write(root):
    draft = new(
        part=Variant("Memo", new(text=root["text"])),
        sizes=root["sizes"],
        data=root["data"],
        leaves=[new(weight=weight) for weight in root["weights"]],
    )
    return flatbuffer.write(SCHEMA, draft)


def read(data):
    root = flatbuffer.read(SCHEMA, data)
    return {
        "text": root["part"]
        and root["part"].table["text" if root["part"].kind == "Memo" else "weight"],
        "sizes": root["sizes"],
        "data": bytes(root.raw("data")),
        "weights": [leaf["weight"] for leaf in root["leaves"]],
    }


@given(roots)
def test_what_is_written_reads_back(root):
    assert read(write(root)) == root


@given(roots, floats)
def test_an_edit_changes_nothing_else_and_keeps_the_old_bytes_aligned(root, weight):
    original = write(root)
    table = flatbuffer.read(SCHEMA, original)
    edited = flatbuffer.write(SCHEMA, table.edit(leaves=[*table["leaves"], new(weight=weight)]))
    assert read(edited) == root | {"weights": [*root["weights"], weight]}
    assert edited.index(original) % flatbuffer.ALIGNMENT == 0


@given(roots, st.data())
def test_damage_gives_a_format_error_or_a_value_and_nothing_else(root, data):
    damaged = bytearray(write(root))
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    try:
        assert read(bytes(damaged[: data.draw(st.integers(0, len(damaged)))])).keys() == root.keys()
    except FormatError as error:
        assert str(error)


def test_defaults_enums_and_infinities():
    root = flatbuffer.read(
        SCHEMA, flatbuffer.write(SCHEMA, new(leaves=[new(), new(weight=-math.inf)]))
    )
    assert [leaf["weight"] for leaf in root["leaves"]] == [0.5, -math.inf]
    assert (root.enum_name("mood"), root["part"], root["sizes"]) == ("glad", None, [])
    assert SCHEMA.enums["Mood"] == {"calm": -1, "cross": 0, "glad": 7}


def test_a_foreign_buffer_is_refused():
    with pytest.raises(FormatError, match="identifier"):
        flatbuffer.read(SCHEMA, struct.pack("<I4s8x", 8, b"ET12"))


def test_the_installed_schemas_parse():
    assert (program_schema().root, xnnpack_schema().root) == ("Program", "XNNGraph")
    assert "debug_handle" in xnnpack_schema().tables["XNode"]
