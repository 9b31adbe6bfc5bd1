"""Data as people save it gives the calls that clean data gives, or a message with the cause."""

import csv
import io
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from scipy.io import wavfile

from numgap import InputError
from numgap.loading.data import media
from numgap.loading.data.sources import open_source
from numgap.loading.model_spec import ModelSpec, as_inputs
from numgap.loading.workload import dataset_of

IMAGES, IDS = torch.arange(60.0).reshape(5, 3, 4) / 8, torch.arange(10).reshape(5, 2)
TEXTS = ["Good, but long.", 'She said "no"; twice.', "naïve 日本語", "7"]


class Pair(torch.nn.Module):
    def forward(self, image, ids, scale=1):
        return image * scale, ids


def load(given, example=(IMAGES[:1], IDS[:1], 3), **fields):
    spec = ModelSpec("pair", Pair(), as_inputs(example), **fields)
    with open_source(given) as source:
        data = dataset_of(source, spec, exports=True)
        return data, list(data)


def texts_in(path, column=None):
    with open_source(path, column) as source:
        return [record.content for record in source.records]


def in_folder(path):
    path.mkdir()
    for number, pair in zip((2, 9, 10, 11, 100), zip(IMAGES, IDS, strict=True), strict=True):
        np.savez(path / f"{number}.npz", *pair)
    (path / "README.txt").write_text("mine")
    (path / "._2.npz").write_text("a Mac's")


WRITERS = {
    "named.npz": lambda p: np.savez(p, ids=IDS, image=IMAGES, files=np.array(["a"] * 5, object)),
    "other_case.npz": lambda p: np.savez_compressed(p, **{"IDs": IDS.int(), " Image": IMAGES}),
    "float64.npz": lambda p: np.savez(p, IMAGES.double(), IDS.double()),
    "big_endian.npz": lambda p: np.savez(p, np.asfortranarray(IMAGES).astype(">f4"), IDS),
    "batched.npz": lambda p: np.savez(p, IMAGES[:, None], IDS[:, None]),
    "named.safetensors": lambda p: save_file({"ids": IDS, "image": IMAGES.bfloat16()}, p),
    "tuple.pt": lambda p: torch.save((IMAGES, IDS), p),
    "LIST.PT": lambda p: torch.save(
        [{"image": a, "ids": b} for a, b in zip(IMAGES, IDS, strict=True)], p
    ),
    "lines.jsonl": lambda p: p.write_text(
        "\n".join(
            json.dumps({"image": a.tolist(), "ids": b.tolist()})
            for a, b in zip(IMAGES, IDS, strict=True)
        )
    ),
    "folder": in_folder,
}


def assert_are_the_samples(calls):
    assert [call.args[2] for call in calls] == [3] * 5
    for place, stored in enumerate((IMAGES, IDS)):
        assert all(call.args[place].is_contiguous() for call in calls)
        torch.testing.assert_close(
            torch.cat([c.args[place] for c in calls]), stored, rtol=0, atol=0
        )


@pytest.mark.parametrize("name", WRITERS)
def test_every_form_of_tensors_gives_the_same_calls(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert_are_the_samples(load(tmp_path / name)[1])


def test_a_loaders_batches_are_cut_to_the_examples_size_and_its_labels_left():
    labelled = torch.utils.data.TensorDataset(IMAGES, IDS, torch.ones(5))
    data, calls = load(iter(torch.utils.data.DataLoader(labelled, batch_size=2)))
    assert_are_the_samples(calls)
    assert data.names[2:] == ["item 1[0]", "item 1[1]", "item 2"]
    assert data.notes == ["The model has no input for the data's value at position 2."]


def test_with_dynamic_shapes_a_loaders_batches_stay_whole():
    batches = [(IMAGES[:3], IDS[:3]), (IMAGES[3:], IDS[3:])]
    assert [len(call.args[0]) for call in load(batches, dynamic_shapes=({0: 1},))[1]] == [3, 2]


def test_the_last_rows_are_repeated_to_fill_their_batch():
    data, calls = load({"image": IMAGES, "ids": IDS}, (IMAGES[:3], IDS[:3]))
    assert data.names == ["data[0:3]", "data[3:5]"]
    assert calls[1].args[0].equal(IMAGES[[3, 4, 3]]) and calls[1].args[1].equal(IDS[[3, 4, 3]])
    with pytest.raises(InputError, match="unequal numbers of samples"):
        load({"image": IMAGES, "ids": IDS[:4]}, (IMAGES[:3], IDS[:3]))


@pytest.mark.parametrize("prefix", ["", "image."])
def test_nested_inputs_match_by_their_path_and_keep_their_layout(tmp_path, prefix):
    pixels = torch.randn(3, 2, 4, 5)
    np.savez(tmp_path / "d.npz", **{f"{prefix}rgb": pixels, f"{prefix}extra.0": IDS[:3]})
    example = {"rgb": pixels[:1].to(memory_format=torch.channels_last), "extra": [IDS[:1]]}
    nest = load(tmp_path / "d.npz", (example,))[1][2].args[0]
    assert nest["rgb"].equal(pixels[2:]) and nest["extra"][0].equal(IDS[2:3])
    assert nest["rgb"].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"x": IMAGES, "y": IDS}, "holds x, y, and the model takes image, ids"),
        ({"image": IMAGES, "ids": IDS[:4]}, "unequal numbers of samples: 5 of image, 4 of ids"),
        (
            {"image": IMAGES.mT, "ids": IDS},
            r"shape \[5, 4, 3\], and the model's example \[1, 3, 4\]",
        ),
        ({"image": IMAGES, "ids": IDS / 3}, "torch.int64 cannot hold"),
        ({"image": IMAGES.double() * 1e60, "ids": IDS}, "torch.float32 cannot hold"),
        ({"image": IMAGES.byte(), "ids": IDS}, "raw pixels"),
        (["a text"], r"Define preprocess\(item\)"),
        ([], "holds no sample"),
        ((1 / n for n in (0,)), "failed after 0 items with ZeroDivisionError"),
        (3, "of type int"),
    ],
)
def test_data_that_does_not_fit_is_refused(data, message):
    with pytest.raises(InputError, match=message):
        load(data)


class Planted:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.pt", lambda path: torch.save([Planted()], path)),
        ("a.npy", lambda path: np.save(path, np.array([Planted()]))),
        ("a.npz", lambda path: np.savez(path, np.array([Planted()]))),
    ],
)
def test_nothing_is_unpickled(tmp_path, name, write):
    write(tmp_path / name)
    with pytest.raises(InputError, match=r"only tensors|arrays of numbers"):
        load(tmp_path / name)


@pytest.mark.parametrize("name", ["float64.npz", "named.safetensors", "tuple.pt"])
@pytest.mark.parametrize("kept", [0, 0.1, 0.9])
def test_a_cut_off_file_is_refused(tmp_path, name, kept):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(InputError, match=name):
        load(path)


def table(texts, separator, header):
    file = io.StringIO()
    rows = [header, *([n, text, "x"] for n, text in enumerate(texts))]
    csv.writer(file, delimiter=separator, lineterminator="\n").writerows(rows)
    return file.getvalue()


@given(
    st.sampled_from([".txt", ".csv", ".jsonl"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-le", "utf-16-be"]),
    st.sampled_from(["\n", "\r\n", "\r", "\r\r\n", "\n\n", "\n \n"]),
    st.sampled_from(",;\t|"),
    st.sampled_from(["text", "Text", " SENTENCE "]),
    st.sampled_from(["", "Reviews of 2024\n\n", "sep=;\n"]),
)
def test_texts_are_the_same_however_they_were_saved(suffix, encoding, end, separator, key, title):
    content = {
        ".txt": "\n".join(TEXTS),
        ".csv": title + table(TEXTS, separator, ["id", key, "label"]) + separator * 2 + "\n",
        ".jsonl": "".join(json.dumps({"id": 1, key: text}) + "\n" for text in TEXTS),
    }[suffix]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, f"data{suffix}")).write_bytes(
            content.replace("\n", end).encode(encoding)
        )
        assert texts_in(path) == TEXTS


@given(
    st.lists(st.text('ab ,;"|\t\n\u2028', min_size=1).map(lambda t: f"a{t}a"), min_size=1),
    st.sampled_from(",;\t|"),
)
def test_any_text_survives_a_csv_file(texts, separator):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "data.csv")).write_text(
            table(texts, separator, ["id", "Body", "z"]), "utf-8"
        )
        assert texts_in(path, "body") == texts


@pytest.mark.parametrize("row", ["{text}\t1", "7\t{text}", "{text}\tgood", "x\t{text}\ty"])
@pytest.mark.parametrize(
    "texts",
    [
        ['"Alien" is good', 'so "bad'],
        ['"Alien is good', "fine, really", 'so bad"', "last"],
        ['"Alien is good', 'a disk of 5"'],
        ['"Wow"', 'a 5" disk'],
    ],
)
def test_a_file_with_tabs_needs_no_quoting(tmp_path, row, texts):
    header = "\t".join("sentence" if cell == "{text}" else "other" for cell in row.split("\t"))
    lines = [header, *(row.format(text=text) for text in texts)]
    (tmp_path / "dev.tsv").write_text("\n".join(lines))
    assert texts_in(tmp_path / "dev.tsv") == texts


def test_stray_quotes_do_not_join_two_cells(tmp_path):
    (tmp_path / "a.tsv").write_text('question\treply\tlabel\n"Why\tSo there"\t1\n')
    assert texts_in(tmp_path / "a.tsv") == ['"Why']


@pytest.mark.parametrize("header", [["text", "label"], ["label", "text"], ["text"]])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_quoted_file_with_tabs_keeps_its_texts_whole(tmp_path, header, quoting):
    texts = ["two\nlines", 'say "no", twice', "a\tb", "plain, too"]
    with (tmp_path / "a.tsv").open("w", newline="") as file:
        writer = csv.DictWriter(file, header, "good", delimiter="\t", quoting=quoting)
        writer.writeheader()
        writer.writerows({"text": text} for text in texts)
    assert texts_in(tmp_path / "a.tsv") == texts


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
@pytest.mark.parametrize("second", ["input", "context"])
def test_an_instruction_is_read_with_its_input(tmp_path, suffix, second):
    rows = [
        {"instruction": "Name a fruit.", second: "", "output": "A fig."},
        {"instruction": "Translate.", second: "Guten Tag", "output": "Good day"},
        {"instruction": "Count.", second: None, "output": "1, 2"},
    ]
    with (path := tmp_path / f"a{suffix}").open("w", newline="") as file:
        if suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    assert texts_in(path) == ["Name a fruit.", "Translate.\n\nGuten Tag", "Count."]
    assert texts_in(path, "instruction") == ["Name a fruit.", "Translate.", "Count."]


def test_an_empty_text_gives_way_to_the_next_known_key(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "", "prompt": "Hi"}\n{"text": null}\n"Bye"\n')
    assert texts_in(tmp_path / "a.jsonl") == ["Hi", "Bye"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"id,body\n1,x\n", "Name the column of texts with --column"),
        ("a.csv", b"body,kind\nWhy?,question\nNo.,answer\n", "Name the column of texts"),
        ("a.csv", b"text\nfine\nGood, but long\n", "Line 3 of .* has 2 cells"),
        ("a.csv", b'text\nfine\n"never closed\nnext\n', "Line 3 of .* is not CSV"),
        ("a.txt", "ok\nnaïve".encode("cp1252"), "Line 2 of .* is not UTF-8"),
        ("a.txt", "\u4f60 hello".encode("utf-16-le"), "UTF-16 without a mark"),
        ("a.jsonl", b'"ok"\n{"text": "cut', "a.jsonl:2 is not JSON"),
        ("a.jsonl", b'{"body": "x"}', "its keys are body"),
        ("a.jsonl", b'{"body": "x", "labels": [0, 1]}', "its keys are body, labels"),
        ("a.jsonl", b'{"task": "Name one.", "input": ""}', "input is empty and task has a text"),
        ("a.tsv", b'text\n"One\ntwo"\n', "Line 2 of .* has a quote that may"),
        ("a.tsv", b'text\tn\n"One\ntwo"\t1\n"A" b\t2\n', "Line 2 of .* has a quote that may"),
        ("a.txt", b"\n\n", "holds no sample"),
        ("a.xlsx", b"", "cannot tell what"),
    ],
)
def test_a_text_file_that_is_in_doubt_names_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        texts_in(tmp_path / name)


def test_a_sound_has_one_channel_at_16_khz(tmp_path):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    wavfile.write(
        tmp_path / "a.wav", 44100, (np.stack([tone(44100)] * 2, 1) * 32768).astype(np.int16)
    )
    assert np.allclose(media.decode(tmp_path / "a.wav")[99:-99], tone(16000)[99:-99], atol=2e-3)


def test_floats_on_the_scale_of_integers_are_no_sound(tmp_path):
    wavfile.write(tmp_path / "a.wav", 16000, np.float32([0, 20000, -20000]))
    with pytest.raises(InputError, match="floats of up to 20000"):
        media.decode(tmp_path / "a.wav")
