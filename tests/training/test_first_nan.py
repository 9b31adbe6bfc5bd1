"""The first-NaN report names the right place, and keeps quiet when nothing is wrong."""

import copy
import inspect
import math
import random
from collections import UserDict
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from watching import Block, Net, logging, loss_of, train, watch

import numgap
from numgap.numerics.statistics.pending import OnDevice
from numgap.numerics.statistics.summary import Summary
from numgap.training.nan import backward, guard


def line_with(function, text):
    lines, first = inspect.getsourcelines(function)
    [line] = [first + n for n, line in enumerate(lines) if text in line]
    return line


def place(report):
    return report.step, report.layer, report.tensor, report.direction, report.origin


def at(step, action):
    return lambda now: action() if now == step else None


@pytest.fixture(params=["at once", "at the end of the step"])
def results_known(request, monkeypatch):
    """On an accelerator the guard learns nothing before the step ends."""
    if request.param == "at once":
        return True
    start, note = guard.start_extremes, guard.Guard._note_parameters

    def deferred(tensor):
        summary = start(tensor)
        return OnDevice(torch.zeros(1), lambda _: summary)

    monkeypatch.setattr(guard, "start_extremes", deferred)
    monkeypatch.setattr(backward, "start_extremes", deferred)
    monkeypatch.setattr(backward, "_is_at_hand", lambda tensor: False)
    monkeypatch.setattr(guard, "ready", lambda pending: None)
    monkeypatch.setattr(
        guard.Guard, "_note_parameters", lambda self, call, on_cpu: note(self, call, on_cpu=True)
    )
    assert not isinstance(deferred(torch.ones(1)), Summary)
    return False


def test_a_healthy_run_has_no_report(results_known):
    assert train(Net()).first_nan is None


def test_an_overflow_in_a_layer_that_no_feature_watches(results_known, tmp_path, caplog):
    model = Net()
    grow = at(3, lambda: model.blocks[1].fc1.weight.data.fill_(3e38))
    config = logging(layers={"exact_layer_names": ["head"]}, freq=100)
    report = train(
        model, plant=grow, config=config, log_dir=tmp_path, first_nan="every_layer"
    ).first_nan
    assert place(report) == (3, "blocks.1.fc1", "output", "forward", "layer")
    assert report.source.file.endswith("watching.py")
    assert report.source.line == line_with(Block.forward, "self.fc1(")
    amax = {row.step: row.value for row in report.history if row.tensor == "output"}
    assert [math.isfinite(amax[step]) for step in range(4)] == [True, True, True, False]
    assert repr(numgap.load_log(tmp_path).first_nan) == repr(report)
    assert caplog.text.count("FIRST NAN") == 1
    assert "blocks.1.fc1" in caplog.text


IDLE = logging(freq=100)


def test_on_an_idle_step_the_block_is_run_again_to_find_the_layer():
    model = Net()
    grow = at(3, lambda: model.blocks[1].fc1.weight.data.fill_(3e38))
    report = train(model, plant=grow, config=IDLE).first_nan
    assert place(report) == (3, "blocks.1.fc1", "output", "forward", "layer")
    assert (report.op, report.source.line) == ("aten.addmm", line_with(Block.forward, "self.fc1("))
    assert {row.step for row in report.history if row.layer == "blocks.1.fc1"} == {0}
    assert {row.step for row in report.history if row.layer == "blocks.1"} == {0, 1, 2, 3}


def test_where_that_cannot_be_done_the_block_is_named_with_the_first_layer_to_show_it(
    results_known,
):
    model = Net()
    plant = at(2, lambda: model.blocks[0].fc1.register_forward_hook(lambda m, x, y: y * math.inf))
    report = train(model, plant=plant, config=IDLE).first_nan
    assert (report.step, report.layer, report.direction) == (2, "blocks.0", "forward")
    assert "first_nan='every_layer'" in report.explanation
    assert "blocks.0.fc2" in report.explanation


class Rooted(nn.GELU):
    offset = 1.0

    def forward(self, x):
        return x + (x * 0 + self.offset).sqrt()


def test_a_backward_nan_inside_a_block_on_an_idle_step(results_known):
    model = Net()
    model.blocks[0].act = Rooted()
    plant = at(2, lambda: setattr(model.blocks[0].act, "offset", 0.0))
    report = train(model, plant=plant, config=IDLE).first_nan
    found = report.step, report.layer, report.direction, report.op
    if results_known:
        assert found == (2, "blocks.0.act", "backward", "SqrtBackward0")
    else:
        assert found == (2, "blocks.0", "backward", None)
        assert "first_nan='every_layer'" in report.explanation


def test_a_gradient_hook_is_not_taken_for_the_operator_after_it():
    def spoil(module, args, output):
        output.register_hook(lambda gradient: gradient * math.inf)

    model = Net()
    plant = at(2, lambda: model.blocks[0].fc1.register_forward_hook(spoil))
    report = train(model, plant=plant, config=IDLE).first_nan
    assert (report.step, report.layer, report.op) == (2, "blocks.0.fc1", None)
    assert "gradient hooks" in report.explanation


def test_a_bad_weight_inside_a_block_on_an_idle_step():
    model = Net()
    spoil = at(2, lambda: model.blocks[0].fc2.weight.data[3].fill_(math.nan))
    report = train(model, plant=spoil, config=IDLE).first_nan
    assert place(report) == (2, "blocks.0.fc2", "weight", "forward", "weight")


def test_the_history_has_the_layers_logged_statistics():
    model = Net()
    grow = at(12, lambda: model.stem.weight.data.fill_(3e38))
    report = train(model, 14, grow, config=logging(["activation"], ["std"])).first_nan
    assert [row.step for row in report.history if row.stat == "std"] == list(range(5, 13))


def test_one_of_torchs_own_layers_is_named_by_the_line_that_calls_it():
    model = Net()
    model.blocks[1].norm.weight.data.fill_(3e38)
    report = train(model).first_nan
    assert (report.layer, report.op) == ("blocks.1.norm", "aten.native_layer_norm")
    assert report.source.file.endswith("watching.py")
    assert report.source.line == line_with(Block.forward, "self.norm(")


def test_a_bad_weight(results_known):
    model = Net()
    spoil = at(2, lambda: model.blocks[0].norm.bias.data[3].fill_(math.nan))
    report = train(model, plant=spoil).first_nan
    assert place(report) == (2, "blocks.0.norm", "weight.bias", "forward", "weight")


def test_bad_data(results_known):
    def batch(step):
        return torch.randn(4, 32) / (step != 1)

    report = train(Net(), batch=batch).first_nan
    assert place(report) == (1, "", "activation", "forward", "input")


class Risky(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)
        self.register_buffer("calls", torch.zeros(()))
        self.shift, self.seen = 100.0, []

    def forward(self, x):
        self.calls += 1
        self.seen.append(len(x))
        harmless = torch.where(x > 1e9, 1 / (x.detach() * 0), x)
        hidden = nn.functional.dropout(self.first(harmless), 0.1)
        logarithm = (hidden + self.shift).log()
        return self.second(logarithm * 2)


def test_code_between_layers_is_named_by_its_line_and_operator():
    model = nn.Sequential(nn.Linear(32, 32), Risky())
    twin = copy.deepcopy(model)
    torch.manual_seed(1)
    report = train(model, plant=at(2, lambda: setattr(model[1], "shift", 0.0))).first_nan
    state = torch.get_rng_state()
    assert place(report) == (2, "1", "intermediate", "forward", "code")
    assert (report.op, report.source.line) == ("aten.log", line_with(Risky.forward, ".log()"))
    # Running the module again left no trace.
    torch.manual_seed(1)
    train(twin, first_nan=False)
    assert (model[1].calls, model[1].seen) == (5, [4] * 5)
    assert torch.equal(state, torch.get_rng_state())


def test_without_a_second_run_the_lines_around_it_are_named(results_known, monkeypatch):
    monkeypatch.setattr(guard.ModuleReplay, "find_operator", lambda _: None)
    model = Risky()
    model.shift = 0.0
    report = train(model).first_nan
    assert (report.op, report.source.line) == (None, line_with(Risky.forward, "self.second("))
    first = line_with(Risky.forward, "self.first(")
    assert f"after first (called at test_first_nan.py:{first})" in report.explanation


class Distance(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        hidden = self.left(x)
        return self.right(hidden) + (hidden - hidden).square().sum().sqrt()


class Norm(nn.Module):
    def forward(self, x):
        return x + (x * 0).square().sum().sqrt()


@pytest.mark.parametrize(
    ("middle", "origin"), [(Norm, "layer"), (Distance, "code")], ids=["layer", "code"]
)
def test_a_nan_in_the_backward_pass(results_known, middle, origin):
    model = nn.Sequential(Block(32), middle(), Block(32))
    report = train(model).first_nan
    assert place(report) == (0, "1", "dgrad", "backward", origin)
    assert (report.op, report.source.line) == ("SqrtBackward0", line_with(middle.forward, "sqrt"))


class Recomputed(nn.Sequential):
    def forward(self, x):
        for child in self:
            x = checkpoint(child, x, use_reentrant=self.is_reentrant)
        return x


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_nan_in_a_checkpointed_backward_pass(is_reentrant):
    inner = Recomputed(Block(32), Distance(), Block(32))
    inner.is_reentrant = is_reentrant
    report = train(nn.Sequential(nn.Linear(32, 32), inner)).first_nan
    assert place(report) == (0, "1.1", "dgrad", "backward", "code")
    assert (report.op, report.source.line) == ("SqrtBackward0", line_with(Distance.forward, "sqrt"))


def test_a_nan_from_the_loss(results_known):
    report = train(Net(), loss=lambda output: (output * 0).square().sum().sqrt()).first_nan
    assert place(report) == (0, "head", "gradient", "backward", "loss")


class Mask(nn.Module):
    def forward(self, x):
        return x.new_full((len(x), len(x)), -math.inf).triu(1)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.mask, self.attention = Mask(), nn.MultiheadAttention(32, 2)
        self.head = nn.Linear(32, 4)

    def forward(self, x):
        mask = self.mask(x)
        x = x.nan_to_num()
        logits = self.head(self.attention(x, x, x, attn_mask=mask)[0])
        return logits.masked_fill(torch.arange(4) == 3, -math.inf)


def with_gaps(step):
    return torch.randn(4, 32).index_fill(1, torch.tensor([step]), math.nan)


def masked_loss(logits):
    return nn.functional.cross_entropy(logits, torch.zeros(4, dtype=torch.long))


def test_masks_and_missing_values_are_no_failure(results_known):
    assert train(Masked(), batch=with_gaps, loss=masked_loss).first_nan is None


@pytest.mark.parametrize(("step", "batch"), [(0, None), (2, with_gaps)])
def test_they_do_not_take_the_blame_for_a_real_one(results_known, step, batch):
    model = Masked()

    def plant(now):
        if now == step:
            model.attention.out_proj.bias.data.fill_(5)
            model.head.weight.data.fill_(3e38)

    report = train(model, plant=plant, batch=batch, loss=masked_loss).first_nan
    assert place(report) == (step, "head", "output", "forward", "layer")


def test_a_nan_gradient_that_is_masked_again_is_no_failure():
    def entropy(logits):
        terms = logits.exp() * logits
        return terms.masked_fill(logits.isinf(), 0).sum()

    model = Masked()
    assert train(model, loss=entropy).first_nan is None
    logits = model(torch.randn(4, 32))
    assert torch.autograd.grad(entropy(logits), logits)[0].isnan().any()


class Does(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


@pytest.mark.parametrize("middle", [nn.Linear, lambda *_: nn.LayerNorm(32)])
def test_a_negative_infinity_is_not_blamed_on_the_layer_that_makes_nan_of_it(results_known, middle):
    model = nn.Sequential(nn.ReLU(), Does(torch.log), middle(32, 32))
    assert place(train(model).first_nan) == (0, "1", "output", "forward", "layer")
    report = train(middle(32, 32), batch=lambda step: torch.zeros(4, 32).log()).first_nan
    assert report.origin == "input"


def test_code_outside_any_forward_is_not_taken_for_the_data(results_known):
    model = nn.ModuleDict({"encoder": nn.Linear(4, 4), "decoder": nn.Linear(4, 4)})
    with watch(model) as watcher:
        model.decoder((1e9 * model.encoder(torch.randn(8, 4))).exp())
    assert place(watcher.first_nan) == (0, "decoder", "activation", "forward", "code")
    assert "after encoder" in watcher.first_nan.explanation


def test_a_gradient_penalty_is_not_blamed_on_a_layer():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), torch.ones(2, 4, requires_grad=True)
    with watch(model) as watcher:
        [slope] = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        (0 * slope).square().sum().sqrt().backward()
    assert (watcher.first_nan.origin, watcher.first_nan.op) == ("loss", "SqrtBackward0")


def test_harmless_gaps_in_the_same_step_do_not_take_the_blame(results_known):
    model = nn.Sequential(Does(torch.nan_to_num), nn.Linear(32, 4), Does(lambda x: (1e9 * x).exp()))
    report = train(model, batch=with_gaps).first_nan
    assert place(report) == (0, "2", "output", "forward", "layer")
    assert "not certain: the activation of the model" in report.explanation


def test_a_usual_gap_that_spreads_is_named_as_a_possible_cause(results_known):
    model = nn.Sequential(Does(lambda x: x[:, 2:]), nn.Linear(30, 4))
    report = train(model, batch=with_gaps).first_nan
    assert report.step == 2
    assert "not certain: the activation of 0" in report.explanation


class Padded(Block):
    is_padded = False

    def forward(self, x):
        return super().forward(x).masked_fill(torch.arange(32) < self.is_padded, 0)


def test_an_infinite_gradient_that_a_block_masks_is_no_failure_on_an_idle_step():
    model = nn.Sequential(Padded(32), Padded(32))
    pad = at(2, lambda: setattr(model[1], "is_padded", True))
    watcher = train(model, plant=pad, loss=lambda y: y.abs().sqrt().sum(), config=IDLE)
    assert watcher.first_nan is None


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.scales = nn.ParameterList([torch.ones(32)])
        self.layer = nn.utils.parametrizations.weight_norm(nn.Linear(32, 32))
        self.norm = nn.BatchNorm1d(32).eval()

    def forward(self, x):
        return self.norm(self.layer(x * self.scales[0]))


@pytest.mark.parametrize(
    ("name", "layer", "word"),
    [
        ("scales.0", "scales", "parameter '0'"),
        ("layer.parametrizations.weight.original1", "layer", "parameter 'parametrizations."),
        ("norm.running_var", "norm", "buffer 'running_var'"),
    ],
)
def test_state_of_other_kinds(results_known, name, layer, word):
    model = Listed()
    spoil = at(1, lambda: model.state_dict()[name].fill_(math.nan))
    report = train(model, plant=spoil).first_nan
    assert (report.step, report.layer, report.origin) == (1, layer, "weight")
    assert word in report.explanation


@pytest.mark.parametrize("kind", [SimpleNamespace, UserDict])
def test_bad_data_in_a_batch_object(kind):
    class Unpacking(nn.Linear):
        def forward(self, batch):
            return super().forward(2 * (batch["x"] if kind is UserDict else batch.x))

    report = train(Unpacking(32, 4), batch=lambda step: kind(x=with_gaps(step))).first_nan
    assert report.origin == "input"


def test_no_operator_is_named_from_an_input_that_was_changed_in_place():
    model = nn.Sequential(nn.Linear(32, 32), Does(lambda x: x.mul_(1e30) * 1e30))
    report = train(model).first_nan
    assert (report.layer, report.op) == ("1", None)


def test_of_two_updates_in_a_step_the_first_takes_the_blame():
    model = nn.Sequential(nn.Linear(32, 32), Norm())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch(model) as watcher:
        watcher.step()
        for _ in range(2):
            loss_of(model(torch.randn(4, 32))).backward()
            optimizer.step()
    assert place(watcher.first_nan) == (1, "1", "dgrad", "backward", "layer")


def test_a_disabled_scaler_is_none():
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    for given in (None, scaler):
        assert train(nn.Sequential(Block(32), Norm()), scaler=given).first_nan.step == 0


def test_a_healthy_run_never_runs_a_module_twice():
    calls = []
    gaps = Does(lambda x: calls.append(1) or x.log())
    model = nn.Sequential(gaps, Does(lambda x: x.nan_to_num(0, 0, 0)), nn.Linear(32, 4))
    assert train(model).first_nan is None
    assert len(calls) == 5


class Averaging(nn.Module):
    def __init__(self, is_stateful):
        super().__init__()
        self.count = nn.Parameter(torch.zeros(()), requires_grad=False)
        self.is_stateful, self.generator = is_stateful, torch.Generator().manual_seed(0)

    def forward(self, x):
        noise = random.random() + torch.rand((), generator=self.generator)
        if self.is_stateful:
            self.count += 1
        return (x + noise).log()


@pytest.mark.parametrize("is_stateful", [False, True])
def test_the_second_run_changes_no_weight_and_no_random_state(is_stateful):
    states = []
    for first_nan in (False, True):
        random.seed(0)
        model = Averaging(is_stateful)
        with watch(model, first_nan=first_nan) as watcher:
            model(torch.tensor([-9.0]))
        states.append((random.random(), model.generator.get_state().tolist(), model.count.item()))
    assert states[0] == states[1]
    assert watcher.first_nan.op == (None if is_stateful else "aten.log")


def scaled_training(model, scaler, steps, dtype=torch.float16, plant=lambda step: None, **options):
    optimizer, skipped = torch.optim.SGD(model.parameters(), 1e-5), []
    with watch(model, **options) as watcher:
        for step in range(steps):
            plant(step)
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype):
                loss = loss_of(model(torch.randn(4, 32)))
            scale = scaler.get_scale()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            skipped += [step] * (scaler.get_scale() < scale)
            watcher.step()
    return watcher, skipped


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float16, 2**22), (torch.bfloat16, 2.0**127)])
def test_a_loss_scalers_overflows_are_routine(results_known, dtype, scale):
    scaler = torch.amp.GradScaler("cpu", init_scale=scale, growth_interval=3)
    watcher, skipped = scaled_training(Net(), scaler, 24, dtype)
    assert watcher.first_nan is None
    assert len(skipped) > 3
    assert skipped[-1] > len(skipped)
    assert watcher.overflow_steps == skipped


def test_a_forward_overflow_is_not_routine_under_a_scaler():
    model, scaler = Net(), torch.amp.GradScaler("cpu", init_scale=2**20)
    grow = at(9, lambda: model.blocks[0].fc2.weight.data.fill_(3e4))
    watcher, _ = scaled_training(model, scaler, 11, plant=grow)
    assert place(watcher.first_nan) == (9, "blocks.0.fc2", "output", "forward", "layer")
    assert (watcher.first_nan.dtype, watcher.first_nan.value) == ("float16", "inf")


def test_a_nan_that_no_scale_cures_is_reported():
    model, scaler = nn.Sequential(Block(32), Norm()), torch.amp.GradScaler("cpu")
    watcher, _ = scaled_training(model, scaler, 3)
    report = watcher.first_nan
    assert (report.layer, report.direction, report.op) == ("1", "backward", "SqrtBackward0")
    assert report.step not in watcher.overflow_steps
    assert "no loss scale helps" in report.explanation


def own_scaling(model, skips, **options):
    optimizer, scale = torch.optim.SGD(model.parameters(), 1e-9), 2.0**18
    with watch(model, **options) as watcher:
        for _ in range(12):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(model(torch.randn(4, 32)))
            (loss * scale).backward()
            watcher.step()
            if skips and not all(p.grad.isfinite().all() for p in model.parameters()):
                scale /= 2
            else:
                optimizer.step()
    return watcher


def test_a_scaler_of_the_users_own_is_told_by_its_skipped_steps():
    watcher = own_scaling(Net(), skips=True)
    assert watcher.first_nan is None
    assert watcher.overflow_steps[0] == 0
    assert own_scaling(Net(), skips=True, scaler=False).first_nan.step == 0


def test_an_overflow_that_reaches_the_weights_is_reported_where_it_arose():
    report = own_scaling(Net(), skips=False).first_nan
    assert (report.step, report.layer, report.direction) == (0, "head", "backward")
    assert "not skipped" in report.explanation


def test_a_step_that_an_exception_ends_is_reported():
    model = Net()
    nn.init.constant_(model.stem.weight, 3e38)
    with pytest.raises(ArithmeticError), watch(model) as watcher:
        if not model(torch.randn(4, 32)).isfinite().all():
            raise ArithmeticError
    assert place(watcher.first_nan) == (0, "stem", "output", "forward", "layer")
