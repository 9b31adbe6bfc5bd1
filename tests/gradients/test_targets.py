"""`--backward` on PyTorch's own targets, and how its results are shown."""

import copy
import json

import pytest
import torch
from browsing import opened, visit_every_view
from differentiating import around, assert_figures, batch, compare, custom, plain_gradients
from support import CASES, Composed, line_of
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import numgap
from numgap.cli.program import app


class Trained(nn.Module):
    """It has most of what a model in training mode can have."""

    def __init__(self, is_reentrant):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 8, sparse=True), nn.Linear(8, 9)
        self.convolution, self.norm = nn.Conv1d(8, 8, 1), nn.BatchNorm1d(8)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, 0.2, batch_first=True)
        self.recurrent, self.unused = nn.LSTM(8, 8, batch_first=True), nn.Linear(2, 2)
        self.head.bias.requires_grad_(False)
        self.is_reentrant = is_reentrant

    def forward(self, tokens):
        x = self.norm(self.convolution(self.embedding(tokens).mT)).relu_().mT
        x = checkpoint(self.block, x, use_reentrant=self.is_reentrant)
        return self.head(self.recurrent(x)[0])


def squares(output):
    return output.float().square().mean()


@pytest.mark.parametrize(("target", "is_reentrant"), [("eager", True), ("bf16", False)])
def test_a_model_in_training_mode(target, is_reentrant):
    model, tokens = Trained(is_reentrant), torch.randint(9, (4, 3))
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    result = numgap.compare(model, tokens, target=target, backward=True)
    assert result.verdict == {"eager": "match", "bf16": "precision"}[target]
    # Other dropout masks on the two sides would leave next to nothing of the gradients.
    assert result.snr_db > 12 and abs(result.attribution.unexplained) < 0.05
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    assert [each.name for each in result.gradients] == trained and len(result.outputs) == 1
    assert [each.name for each in result.gradients if each.vanishes] == ["convolution.bias"]
    assert "unused.weight, unused.bias is zero or missing" in " ".join(result.notes)
    torch.testing.assert_close(model.state_dict(), before)
    assert all(p.grad is None for p in model.parameters()) and state.equal(torch.get_rng_state())


def test_the_figures_are_those_of_plain_runs():
    model = around(lambda model, x: functional.gelu(x) * model.gain)
    result = numgap.compare(model, batch(), target="bf16", backward=True, loss=squares)
    right = plain_gradients(model, batch(), squares)
    assert_figures(result, right, plain_gradients(model.bfloat16(), batch().bfloat16(), squares))
    assert result.snr_db == min(each.snr_db for each in (*result.gradients, *result.outputs))


@pytest.mark.parametrize(("scale", "cause"), [(1e-7, "underflow"), (1e5, "overflow")])
def test_gradients_that_leave_the_range_of_float16(scale, cause):
    options = {"target": "fp16", "autocast": True, "loss": lambda y: y.sum() * scale}
    result = compare(lambda model, x: x.tanh(), **options)
    assert (result.findings[0].cause, result.findings[0].direction) == (cause, "backward")
    assert result.outputs[0].snr_db > 50 and not result.passes()


def test_rounding_that_crosses_a_kink_is_placed_at_the_kink():
    def near_zero(model, x):
        return (x + 8 - 8).relu()

    finding = compare(near_zero, target="bf16").findings[0]
    assert finding.ops == ["aten.threshold_backward"] and "across a kink" in finding.explanation


def test_a_nan_gradient_gets_the_operator_and_the_forward_line():
    def masked_root(model, x):
        root = x.sqrt()
        return root.where(x > 0, 0)

    result = compare(masked_root, target="eager")
    [finding] = result.findings
    assert (result.verdict, finding.cause, finding.direction) == ("fault", "nonfinite", "backward")
    assert finding.lines[0].line == line_of(masked_root, "sqrt")


def test_eager_shows_what_float32_loses():
    def variance(model, x):
        return (x + 1e4).square().mean(-1, keepdim=True) - (x + 1e4).mean(-1, keepdim=True) ** 2 + x

    result = numgap.compare(around(variance), batch(), target="eager")
    assert result.verdict == "precision" and "cancels" in result.findings[0].explanation
    assert not result.gradients and not result.passes()


def test_inputs_count_if_they_ask_or_nothing_else_trains():
    alone = numgap.compare(nn.Tanh(), batch(), target="eager", backward=True)
    assert [each.name for each in alone.gradients] == ["input 0"]
    both = numgap.compare(nn.Linear(8, 2), batch().requires_grad_(), target="eager", backward=True)
    assert [each.name for each in both.gradients] == ["weight", "bias", "input 0"]


def test_samples_of_other_sizes_and_a_data_set():
    function = custom(torch.tanh, lambda g, x, y: g * (1 - y))
    model = around(lambda model, x: function(functional.dropout(x, 0.2)))
    for given in ({"samples": [batch(), batch()[:5]]}, {"data": list(torch.randn(3, 12, 8))}):
        result = numgap.compare(model, batch(), target="eager", backward=True, **given)
        assert result.findings[0].cause == "gradient" and result.samples > 1


def test_the_float32_island_that_inductor_runs_in_bfloat16():
    path = CASES / "gradients" / "compiled_float32_island.py"
    result = numgap.compare(path, target="inductor", autocast=True, backward=True)
    [finding] = result.findings
    assert (result.verdict, finding.direction, finding.lines[0].line) == ("fault", "backward", 15)
    assert finding.ops[0] == "aten.mm" and "in bfloat16" in finding.explanation
    assert result.faithful and result.outputs[0].snr_db > 40
    with torch._functorch.config.patch(backward_pass_autocast="off"):
        assert numgap.compare(path, target="inductor", autocast=True, backward=True).passes()


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"target": "xnnpack"}, "The target xnnpack runs no backward pass"),
        ({"target": "eager", "loss": lambda y: y}, r"returns a torch.float32 of shape \[12, 4\]"),
        ({"target": "eager", "loss": lambda y: y.lost}, "The loss failed with AttributeError"),
        ({"target": "eager", "loss": 3}, "is of type int"),
    ],
)
def test_what_cannot_be_differentiated_is_refused(options, says):
    with pytest.raises(numgap.InputError, match=says):
        compare(lambda model, x: x, **options)


def test_a_loss_without_gradients_is_inconclusive():
    result = compare(lambda model, x: x, target="eager", loss=lambda y: y.detach().sum())
    assert result.verdict == "inconclusive" and "Every gradient" in result.unchecked[0]
    with pytest.raises(numgap.InputError, match="no parameter that requires a gradient"):
        numgap.compare(
            Composed(lambda m, x: x * 1.5), torch.arange(3), target="bf16", backward=True
        )


def test_the_screen_the_folder_and_the_page_show_gradients(browser, tmp_path, capfd):
    path = CASES / "gradients" / "norm_backward.py"
    command = ["compare", str(path), "--target", "eager", "--backward", "--out", str(tmp_path)]
    assert app(command, standalone_mode=False) == 1
    screen = " ".join(capfd.readouterr().out.split())
    assert "the worst gradient, of 0.weight," in screen
    assert "100% 1 backward wrong gradient norm_backward.py:17" in screen
    stored = numgap.load(tmp_path)
    document = json.loads(stored.to_json())
    assert document["findings"][0]["direction"] == "backward" and len(document["gradients"]) == 8
    _, expected, seen = stored.tensors(stored.findings[0])
    assert 0.9 < torch.cosine_similarity(expected.flatten(), seen.flatten(), 0) < 0.999
    with opened(browser, tmp_path / "report.html") as page:
        texts = visit_every_view(page)
    assert "wrong gradient (backward)" in texts["overview"] and "5.bias" in texts["gradients"]
