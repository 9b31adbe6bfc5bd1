"""Each kind of failure is reported at its step, layer and line, and healthy runs have no event."""

import functools
import math
import sys

import pytest
import torch
from support import ROOT, line_of
from torch import nn
from torch.nn import functional as F
from watching import Net, events_of, loss_of, train, watch

import numgap

sys.path.append(str(ROOT / "benchmarks" / "training_failures"))
import failure_trials
import healthy_runs
from failure_kinds import FAILURES


@pytest.mark.parametrize("start", [0, failure_trials.IDLE_START], ids=["logged", "idle"])
@pytest.mark.parametrize("name", FAILURES)
def test_the_step_the_layer_and_the_line(name, start):
    answer = failure_trials.with_numgap(FAILURES[name], 4, start)
    assert False not in failure_trials.scores(FAILURES[name], answer), answer


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("seed", range(5))
def test_a_healthy_run_with_a_warm_up_and_a_scaler_has_no_event(seed):
    watcher, losses = healthy_runs.train(seed, 110, functools.partial(watch))
    assert (watcher.events, sum(losses[-30:]) < sum(losses[:30])) == ([], True)


class ZeroRoot(nn.Linear):
    def forward(self, x):
        h = F.linear(x, self.weight) * 0
        h = (h * h).sqrt()
        return h + 1


def test_a_nan_in_the_backward_pass_has_its_operator_and_line():
    report = train(nn.Sequential(ZeroRoot(32, 4)), 1).first_nan
    assert (report.layer, report.op) == ("0", "SqrtBackward0")
    assert report.source.line == line_of(ZeroRoot.forward, "sqrt")


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.out = nn.GRU(3, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, series, truth):
        prediction = self.out(self.rnn(series)[0])
        error = (prediction - truth) ** 2
        return {"loss": torch.where(truth.isnan(), 0.0, error).mean(), "prediction": prediction}


def test_targets_that_the_model_masks_too_late_are_named_beside_the_operator():
    model, truth = Forecaster(), torch.randn(2, 5, 3)
    truth[0, 1, 2] = math.nan
    with watch(model) as watcher:
        model(torch.randn(2, 5, 3), truth)["loss"].backward()
    report = watcher.first_nan
    assert (report.op, report.source.line) == ("PowBackward0", line_of(Forecaster.forward, "** 2"))
    assert "activation.1 of the model was not finite" in report.explanation


def test_a_harmless_nan_gradient_before_the_harmful_one_does_not_take_the_blame():
    def loss(output):
        hidden = output.masked_fill(output < 0, 0)
        return (hidden * 1).sqrt().sum()

    report = train(nn.Sequential(ZeroRoot(32, 4), nn.Linear(4, 64)), 1, loss=loss).first_nan
    assert (report.layer, report.source.line) == ("0", line_of(ZeroRoot.forward, "sqrt"))


def test_results_are_let_go_during_a_large_pass_and_the_operator_is_still_found(monkeypatch):
    from numgap.training.nan import backward

    held, after_node = [], backward.BackwardPass._after_node

    def counting(scan, *given):
        after_node(scan, *given)
        held.append(scan._held_bytes)

    def most_held(limit):
        held.clear()
        monkeypatch.setattr(backward, "_MOST_HELD_BYTES", limit)
        model = nn.Sequential(Net(depth=4), nn.Linear(4, 32), ZeroRoot(32, 32), Net(depth=4))
        assert train(model, 1).first_nan.layer == "2"
        return max(held)

    monkeypatch.setattr(backward.BackwardPass, "_after_node", counting)
    assert most_held(2000) < most_held(1 << 30) / 4


@pytest.mark.parametrize("skips", [True, False])
@pytest.mark.parametrize("width", [16, 1024])
def test_a_nan_in_one_weights_gradient_is_found_before_clipping_spreads_it(width, skips):
    model = nn.Sequential(nn.Linear(width, width), nn.Linear(width, width), nn.Linear(width, 1))
    optimizer, steps = torch.optim.SGD(model.parameters(), 1e-3), iter(range(9))

    def spoil(gradient):
        return (
            gradient.index_put((torch.tensor(3), torch.tensor(5)), torch.tensor(math.nan))
            if next(steps) >= 2
            else None
        )

    model[1].weight.register_hook(spoil)
    with watch(model) as watcher:
        for _ in range(5):
            optimizer.zero_grad()
            loss_of(model(torch.randn(8, width))).backward()
            if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite() or not skips:
                optimizer.step()
            watcher.step()
    assert events_of(watcher) == [("nonfinite", 2, "1", "wgrad")]
    assert ("not skipped" in watcher.first_nan.explanation) != skips


def test_an_overflow_in_a_large_weights_product_alone_is_reported_in_its_step():
    model = nn.Sequential(nn.Linear(4, 512), nn.Linear(512, 512, bias=False))
    nn.init.constant_(model[0].bias, 1e25), nn.init.constant_(model[1].weight, 1e-25)
    with watch(model) as watcher:
        (model(torch.randn(2, 4)) * 1e20).sum().backward()
    report = watcher.first_nan
    assert (report.layer, report.tensor, report.op) == ("1", "wgrad", "MmBackward0")


def test_a_nan_loss_whose_gradient_is_finite_is_reported_once():
    model, steps = nn.Linear(32, 4), iter(range(9))

    def loss(output):
        return F.cross_entropy(output, torch.full((4,), -100 if next(steps) >= 3 else 0))

    watcher = train(model, 6, loss=loss)
    assert events_of(watcher) == [("nonfinite", 3, "", "loss")]
    assert (watcher.first_nan.origin, watcher.first_nan.op) == ("loss", "aten.nll_loss")
    assert "Every label" in watcher.first_nan.explanation


def test_a_nan_loss_under_a_scaler_is_no_overflow_and_its_history_starts_before_it():
    model = nn.Linear(16, 4)
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu", 256)
    with watch(model, scaler=scaler) as watcher:
        for step in range(8):
            target = torch.full((8, 4), math.nan if step >= 3 else 0.0)
            with torch.autocast("cpu", torch.float16):
                loss = F.mse_loss(model(torch.randn(8, 16)), target)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            watcher.step()
    report = watcher.first_nan
    assert (report.step, watcher.overflow_steps, len(watcher.events)) == (3, [], 1)
    assert [row.step for row in report.history if row.tensor == "loss"] == [0, 1, 2, 3]
    assert "target was not finite" in report.explanation


def test_another_models_loss_is_not_this_ones():
    model, other = nn.Linear(4, 4), nn.Linear(4, 1)
    with watch(model) as watcher:
        (other(model(torch.ones(1, 4)).detach()) * math.nan).sum().backward()
        assert not [row for row in watcher.step() if row.tensor == "loss"]
    assert watcher.events == []


def test_scanning_goes_on_after_a_skipped_batch(tmp_path, caplog):
    model = nn.Linear(16, 4)
    with watch(model, log_dir=tmp_path) as watcher:
        for step in range(10):
            if step == 7:
                model.weight.data[0, 0] = math.inf
            model(torch.randn(8, 16) * (math.nan if step == 1 else 1))
            watcher.step()
    assert events_of(watcher) == [
        ("nonfinite", 1, "", "activation"),
        ("nonfinite", 7, "", "weight"),
    ]
    assert (watcher.first_nan.step, numgap.load_log(tmp_path).events) == (1, watcher.events)
    assert (caplog.text.count("FIRST NAN"), caplog.text.count("ANOTHER NAN")) == (1, 1)


def test_adams_epsilon_in_float16_is_named_in_the_step_of_the_update():
    model = nn.Linear(32, 4).half()
    batch, loss = lambda step: torch.randn(4, 32).half(), lambda y: 1e-3 * y.square().mean()
    watcher = train(
        model, 3, batch=batch, loss=loss, optimizer=torch.optim.Adam(model.parameters())
    )
    report = watcher.first_nan
    assert (report.step, report.origin, report.direction, report.op) == (
        0,
        "optimizer",
        "update",
        "Adam",
    )
    assert "eps=1e-08, is zero in float16" in report.explanation
    assert len(watcher.events) == 1


def test_an_optimizers_state_that_overflows_is_named():
    model, steps = nn.Linear(32, 4), iter(range(9))
    loss = lambda y: y.square().mean() * (1e24 if next(steps) == 2 else 1)  # noqa: E731
    report = train(model, loss=loss, optimizer=torch.optim.Adam(model.parameters())).first_nan
    assert (report.step, report.origin, report.tensor) == (2, "optimizer", "exp_avg_sq")
    assert model.weight.isfinite().all()


def test_an_optimizer_of_the_users_own_is_checked_on_every_step():
    class Signs(torch.optim.Optimizer):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.data -= 1e-3 * parameter.grad / parameter.grad.abs()

    model = nn.Linear(32, 4)
    batch = lambda step: torch.randn(4, 32) * (step != 3)  # noqa: E731
    report = train(model, batch=batch, optimizer=Signs(model.parameters(), {})).first_nan
    assert (report.step, report.origin, report.tensor, report.op) == (
        3,
        "optimizer",
        "weight",
        "Signs",
    )


class Compensated(torch.optim.Adam):
    def __init__(self, *args):
        super().__init__(*args)
        self.uses_kahan_sum = True


@pytest.mark.parametrize(
    ("dtype", "kind", "rate", "is_lost"),
    [
        (torch.bfloat16, torch.optim.Adam, 1e-5, True),
        (torch.bfloat16, torch.optim.Adam, 1e-2, False),
        (torch.float32, torch.optim.Adam, 1e-5, False),
        (torch.bfloat16, Compensated, 1e-5, False),
    ],
)
def test_updates_that_round_away(dtype, kind, rate, is_lost):
    model = nn.Linear(32, 4).to(dtype)
    batch, before = lambda step: torch.randn(4, 32).to(dtype), model.weight.clone()
    watcher = train(model, 30, batch=batch, optimizer=kind(model.parameters(), rate))
    assert events_of(watcher) == [("lost_updates", 7, "", "update")] * is_lost
    assert not is_lost or (before == model.weight).float().mean() > 0.9


def test_a_warm_up_in_bfloat16_loses_nothing_that_counts():
    model = nn.Linear(32, 4).bfloat16()
    optimizer = torch.optim.Adam(model.parameters())
    warm = lambda step: optimizer.param_groups[0].update(lr=1e-2 * min(1, (step / 40) ** 3))  # noqa: E731
    batch = lambda step: torch.randn(4, 32).bfloat16()  # noqa: E731
    assert train(model, 60, warm, batch, optimizer=optimizer).events == []


def test_a_step_of_an_unrolled_cell_keeps_its_line_however_long_the_sequence():
    class Cell(nn.Linear):
        def forward(self, h, floor):
            return super().forward(h).tanh() + (h * 0 + floor).sqrt()

    model, h = nn.ModuleDict({"cell": Cell(4, 4)}), torch.ones(1, 4)
    with watch(model) as watcher:
        for position in range(250):
            h = model.cell(h, float(position != 30))
        h.sum().backward()
        watcher.step()
    report = watcher.first_nan
    assert (report.layer, report.op) == ("cell", "SqrtBackward0")
    assert report.source.line == Cell.forward.__code__.co_firstlineno + 1


def test_a_batch_that_had_no_backward_pass_is_not_blamed_for_the_weights():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch(model) as watcher:
        model(torch.full((1, 32), math.nan))
        (model(torch.randn(4, 32)) * 0).sum().sqrt().backward()
        optimizer.step()
        watcher.step()
    assert watcher.first_nan.op == "SqrtBackward0"
    assert "earlier batch" in watcher.first_nan.explanation


@pytest.mark.parametrize("how", ["in place", "replaced", "hook"])
def test_one_element_of_a_large_gradient_is_found_on_an_idle_step(how):
    def spoil(weight):
        weight.grad = weight.grad.clone() if how == "replaced" else weight.grad
        weight.grad[601, 77] = math.nan

    model = nn.Sequential(nn.Linear(4, 1100), nn.Linear(1100, 1100))
    optimizer, weight = torch.optim.SGD(model.parameters(), 1e-6), model[1].weight
    with watch(model, start_step=101) as watcher:
        for step in range(3):
            optimizer.zero_grad()
            if (step, how) == (2, "hook"):
                weight.register_post_accumulate_grad_hook(spoil)
            loss_of(model(torch.randn(2, 4))).backward()
            if step == 2 and how != "hook":
                spoil(weight)
            optimizer.step()
            watcher.step()
    assert events_of(watcher) == [("nonfinite", 103, "1", "grad")]
