"""Recipes as numgap writes them and as people edit them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, Composed

import numgap
from numgap.results.recipe import Address, Change, Recipe
from numgap.results.stored.recipe_file import as_recipe, files_of

STORED = ROOT / "tests" / "stored" / "recipe-format-1"
TEXT = (STORED / "recipe.yaml").read_text()

names = st.text() | st.sampled_from(["0", "0.10", "1e3", "010", "no", "null", "~", "1_0", "a: b"])


@st.composite
def changes(draw):
    module, count = draw(names), draw(st.integers(1, 5))
    op = draw(st.sampled_from(["add", "_softmax", "mylib.op"]))
    ops = (Address(module, op, draw(st.integers(1, count)), count),)
    return draw(
        st.sampled_from(
            [
                Change(module, "keep_float", ops, reason=draw(names)),
                Change(module, "set_range", ops, "output", draw(st.floats(50, 100))),
                Change(module, "run_eagerly"),
            ]
        )
    )


@given(st.lists(changes(), max_size=3), st.booleans(), st.none() | st.integers(0, 10**12))
def test_a_recipe_reads_back_the_same(tmp_path_factory, listed, autocast, parameters):
    recipe = Recipe("xnnpack", tuple(listed), "custom", autocast, parameters)
    path = tmp_path_factory.getbasetemp() / "recipe.yaml"
    path.write_bytes(files_of(recipe)["recipe.yaml"])
    assert as_recipe(path) == recipe
    assert [change.reason for change in as_recipe(path).changes] == [c.reason for c in listed]


@given(st.data())
def test_a_damaged_recipe_is_read_or_refused(tmp_path_factory, data):
    start = data.draw(st.integers(0, len(TEXT)))
    patch = data.draw(st.sampled_from(["", "[", "- ", ": ", "{}", "[[]]", "\n", "7", "null", "&a"]))
    path = tmp_path_factory.getbasetemp() / "damaged.yaml"
    path.write_text(TEXT[:start] + patch + TEXT[start + data.draw(st.integers(0, 20)) :])
    try:
        recipe = as_recipe(path)
    except numgap.InputError as error:
        assert str(path) in str(error)
    else:
        path.write_bytes(files_of(recipe)["recipe.yaml"])
        assert as_recipe(path) == recipe


def test_a_stored_recipe_of_format_1_applies():
    def forward(model, x):
        return model.second(model.first(x).tanh()).tanh() + x + x

    model = Composed(forward, first=torch.nn.Linear(8, 8), second=torch.nn.Linear(8, 8))
    x = torch.randn(512, 8)
    x[0, 0] = 50
    graph = numgap.apply_recipe(STORED, model, x).graph
    targets = [str(node.target) for node in graph.nodes]
    assert targets.count("aten.neg.default") == 4
    assert targets.count("quantized_decomposed.choose_qparams.tensor") == 1
    first = next(n for n in graph.nodes if "quantize_per_tensor" in str(n.target))
    assert first.args[1] < 8 / 255, "the range leaves the outlier out"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_other_encodings_and_line_ends_give_the_same(tmp_path, encoding):
    (tmp_path / "recipe.yaml").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert as_recipe(tmp_path) == as_recipe(STORED)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format: 1", "format: 3", "Upgrade numgap"),
        ("format: 1\n", "", "is no recipe"),
        ("break_fusion", "break_fuson", r"recipe.yaml:9: .*Did you mean 'break_fusion'"),
        ("hold_out", "holdout", "Did you mean 'hold_out'"),
        ("add 2/2", "add 3/2", "names no operator"),
        ("99.9", "0.999", "from 50 to 100"),
        ("  tensor: input\n", "", "`tensor` is missing"),
        ("action: set_range", "action: keep_float", "not for keep_float"),
        ("module: first", "module: 0.10", "in quotes"),
    ],
)
def test_a_mistake_is_named(tmp_path, old, new, message):
    (tmp_path / "recipe.yaml").write_text(TEXT.replace(old, new))
    with pytest.raises(numgap.InputError, match=message):
        as_recipe(tmp_path / "recipe.yaml")


@pytest.fixture
def with_tensors(tmp_path):
    tensors = {"scales": torch.ones(2, 1).numpy(), "integers": torch.eye(2).char().numpy()}
    change = Change("a: b", "fit_weights", (Address("a: b", "linear"),), tensors=tensors)
    recipe = Recipe("xnnpack", (change,), "int4", weights="0123")
    for name, data in files_of(recipe).items():
        (tmp_path / name).write_bytes(data)
    return recipe


def test_only_a_recipe_with_tensors_has_format_2(with_tensors, tmp_path):
    read = as_recipe(tmp_path)
    assert read == with_tensors and "format: 2\n" in (tmp_path / "recipe.yaml").read_text()
    assert read.changes[0].tensors["integers"].tolist() == [[1, 0], [0, 1]]
    [text] = files_of(as_recipe(STORED)).values()
    assert b"format: 1\n" in text


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("recipe.safetensors", None, "Keep the recipe.safetensors"),
        ("recipe.safetensors", lambda data: data[:-1] + b"\x07", "belongs to another recipe"),
        ("recipe.yaml", lambda data: data.replace(b"[linear]", b"[conv2d]"), "Remove the change"),
        ("recipe.yaml", lambda data: data.replace(b"scales,", b"scale,"), "Unknown tensor"),
        ("recipe.yaml", lambda data: data.replace(b"scales,", b"7,"), "a list of names"),
    ],
)
def test_tensors_that_are_missing_or_of_another_recipe_are_refused(
    with_tensors, tmp_path, name, damage, message
):
    path = tmp_path / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(numgap.InputError, match=message):
        as_recipe(tmp_path)
