"""Models as users really bring them, on a target that exports and on one that does not."""

import copy
import math
import random
import shutil

import numpy
import pytest
import torch
from support import CASES, Composed
from torch import nn

import numgap

X = torch.linspace(-1, 1, 12).reshape(3, 4)
both = pytest.mark.parametrize("target", ["fp16", "xnnpack"])


def linear(function):
    return Composed(lambda self, *x: function(self.layer, *x), layer=nn.Linear(4, 4))


def test_a_batch_norm_in_training_mode_is_named_and_keeps_its_statistics():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    before = copy.deepcopy(model.state_dict())
    results = numgap.compare(model, X, target=["fp16", "portable"])
    assert "The layer 1 is in training mode" in results["fp16"].notes[-1]
    assert "Call model.eval()" in results.failures[0].message
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert numgap.compare(model.eval(), X, target="fp16").notes == []


@both
def test_random_operators_are_refused_and_draw_none_of_the_users_numbers(target):
    state = torch.get_rng_state()
    with pytest.raises(numgap.InputError, match=r"random numbers.*Call model.eval\(\)"):
        numgap.compare(nn.Dropout(), X, target=target)
    with pytest.raises(numgap.InputError, match=r"random numbers at .*models.py:\d+.*noise in"):
        numgap.compare(Composed(lambda _, x: x + torch.randn_like(x)), X, target=target)
    assert state.equal(torch.get_rng_state())


@pytest.mark.parametrize("draw", [random.random, numpy.random.rand])
def test_other_random_numbers_are_refused_only_if_they_reach_an_output(draw):
    with pytest.raises(numgap.InputError, match="random numbers"):
        numgap.compare(Composed(lambda _, x: x * draw()), X, target="fp16")
    assert numgap.compare(Composed(lambda _, x: x * (draw() < 2)), X, target="fp16").passes()


@both
def test_nan_in_the_reference_is_noted_and_not_blamed_on_the_target(target):
    x = X.clone()
    x[0, 0] = math.nan
    result = numgap.compare(linear(lambda layer, x: layer(x) * 2), x, target=target)
    assert result.passes(min_snr=50) and math.isfinite(result.snr_db)
    assert result.outputs[0].reference_nonfinite == 4 and "in 4 of the 12" in result.notes[-1]


@both
@pytest.mark.parametrize(("x", "message"), [(X * math.nan, "only NaN"), (X[:0], "no numbers")])
def test_a_reference_without_a_number_is_no_match(target, x, message):
    with pytest.raises(numgap.InputError, match=message):
        numgap.compare(nn.Linear(4, 4), x, target=target)


@both
def test_empty_integer_and_boolean_outputs_are_compared_and_stored(target, tmp_path):
    def forward(layer, x, past):
        y = layer(torch.cat([past, x]))
        return past * 2, y.argmax(-1), y > 0

    result = numgap.compare(linear(forward), (X, X[:0]), target=target, out=tmp_path)
    assert result.verdict == "match" and [each.max_abs for each in result.outputs] == [0, 0, 0]
    stored = numgap.load(tmp_path)
    kinds = {stored.tensors(site).target.dtype for site in stored.sites}
    assert {torch.int64, torch.bool} <= kinds


@pytest.mark.parametrize("decide", [lambda x: x.argmax(), lambda x: x > 1], ids=["int", "bool"])
def test_a_decision_that_rounding_flips_is_no_match(decide):
    result = numgap.compare(
        Composed(lambda _, x: decide(x)), torch.tensor([1, 1.0001]), target="fp16"
    )
    assert result.verdict == "precision" and result.outputs[0].max_abs == 1
    assert not result.passes(min_snr=10)


CAUSES = [("fp16", "fp16_rmsnorm_square", "overflow"), ("xnnpack", "xnn_addmm_scales", "kernel")]


@pytest.mark.parametrize(("target", "case", "cause"), CAUSES)
def test_a_model_without_a_source_file_still_gets_its_line(target, case, cause, tmp_path):
    source, names = (CASES / f"{case}.py").read_text(), {"__name__": "typed_in"}
    exec(compile(source, "<stdin>", "exec"), names)
    first = numgap.compare(*names["build"](), target=target, out=tmp_path).findings[0]
    assert (first.cause, first.lines[0].file) == (cause, "<stdin>")
    assert any(word in source.splitlines()[first.lines[0].line - 1] for word in ("addmm", "pow"))
    assert first.module in numgap.report(tmp_path).read_text("utf-8")


def test_spaces_quotes_and_other_scripts_in_every_path(tmp_path, monkeypatch):
    folder = tmp_path / "мои модели" / '模型 (1) [a]\'s "b", 100% #مدل'
    folder.mkdir(parents=True)
    model = shutil.copy(CASES / "xnn_addmm_scales.py", folder / "größe 1.py")
    monkeypatch.setenv("NUMGAP_CACHE_DIR", str(folder / "кэш"))
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    for cached in (False, True):
        result = numgap.compare(model, target="xnnpack", out=folder / "結果 1")
        assert (result.cached, result.findings[0].lines[0].file) == (cached, str(model))
    stored = numgap.load(folder / "結果 1")
    _, expected, target = stored.tensors(stored.findings[0])
    assert stored.findings == result.findings and not expected.equal(target)
    assert "torch.addmm" in (folder / "結果 1" / "report.html").read_text("utf-8")
