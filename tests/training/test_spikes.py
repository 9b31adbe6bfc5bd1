"""Spikes are events, with their step and first layer, and the screen of a log leads with them."""

import json
import math
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import run_numgap
from torch import nn
from torch.nn import functional as F
from watching import Net, events_of, logging, loss_of, train, watch

import numgap
from numgap.results.training.spikes import Size, SpikeFinder


def scaled_at(*steps, factor=1e3):
    return lambda step: torch.randn(8, 32) * (factor if step in steps else 1)


def still(model):
    return torch.optim.SGD(model.parameters(), 0)


def test_a_large_batch_on_an_idle_step_is_an_event_and_shows_in_the_rows(tmp_path):
    model = nn.Sequential(nn.Linear(32, 4))
    options = {"optimizer": still(model), "log_dir": tmp_path, "start_step": 101}
    watcher = train(model, 38, batch=scaled_at(29), **options)
    assert events_of(watcher) == [("spike", 130, "0", "activation")]
    log = numgap.load_log(tmp_path)
    assert log.series("0", "output", "cur_amax")[130] > 500
    done = run_numgap("log", tmp_path)
    assert done.stdout.startswith("SPIKE   at step 130, in the activation of 0")
    [event] = json.loads(run_numgap("log", tmp_path, "--json").stdout)["events"]
    assert list(event) == ["kind", "step", "layer", "tensor", "explanation"]
    assert "model's input" in event["explanation"]


def test_a_spike_does_not_hide_the_next_and_a_lasting_one_is_one_event():
    model = Net()
    batch = scaled_at(15, 25, *range(40, 60))
    assert [
        event.step for event in train(model, 60, batch=batch, optimizer=still(model)).events
    ] == [15, 25, 40]


def test_a_spike_in_a_large_layer_is_found_from_its_edges_on_an_idle_step():
    model = Net(width=256)
    weight = model.blocks[1].fc1.weight
    plant = lambda step: weight.data[77].mul_(1e3 if step == 3 else 1)  # noqa: E731
    batch = lambda step: torch.randn(2100, 256)  # noqa: E731
    watcher = train(model, 4, plant, batch, optimizer=still(model), start_step=101)
    assert events_of(watcher) == [("spike", 104, "blocks.1.fc1", "output")]
    assert "sample" in watcher.events[0].explanation


def test_a_spike_after_a_jump_of_the_learning_rate_names_that_update():
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = lambda step: optimizer.param_groups[0].update(lr=3 if step == 20 else 1e-3)  # noqa: E731
    [event, *_] = train(model, 23, schedule, optimizer=optimizer).events
    assert event.step == 21
    assert "At step 20 the learning rate jumped to 3, 3e+03 times" in event.explanation


def test_a_warm_up_is_not_blamed_for_a_spike():
    finder = SpikeFinder()
    for step, rate in enumerate([1e-9, 1e-4, 2e-4]):
        finder.observe(step, [Size("fc", "output", 2.0)], rate=rate)
    event, _ = finder.observe(3, [Size("fc", "output", 2e4)], rate=3e-4)
    assert "learning rate" not in event.explanation and "its weights" in event.explanation


def test_a_model_that_returns_its_loss_has_a_spike_of_the_loss():
    finder = SpikeFinder()
    for step, loss in enumerate([0.5] * 20 + [9.0]):
        found = finder.observe(step, [Size("fc", "output", 2.0), Size("", "output", loss)], loss)
    assert found[0].tensor == "loss" and "labels" in found[0].explanation


def test_wrong_labels_are_a_spike_of_the_loss_alone():
    model, steps = nn.Linear(32, 4), iter(range(99))
    loss = lambda y: F.mse_loss(y, torch.full_like(y, 4.0 * (next(steps) == 20)))  # noqa: E731
    watcher = train(model, 25, batch=lambda step: torch.randn(64, 32), loss=loss)
    assert events_of(watcher) == [("spike", 20, "", "loss")]


def test_a_spike_of_the_backward_pass_alone_names_the_last_layer_that_has_it():
    model, factors = Net(), iter([1] * 20 + [1e4, 1])
    model.blocks[0].register_full_backward_pre_hook(lambda _, grads: (grads[0] * next(factors),))
    watcher = train(model, 22, optimizer=still(model))
    assert [event[:3] for event in events_of(watcher)] == [("spike", 20, "blocks.0.fc2")]


def test_clipping_does_not_hide_a_spike_of_the_gradients():
    model, factors = Net(), iter([1] * 20 + [1e4, 1])
    model.blocks[0].register_full_backward_pre_hook(lambda _, grads: (grads[0] * next(factors),))
    optimizer = still(model)
    with watch(model) as watcher:
        for _ in range(22):
            optimizer.zero_grad()
            loss_of(model(torch.randn(4, 32))).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            watcher.step()
    assert [event[:3] for event in events_of(watcher)] == [("spike", 20, "blocks.0.fc2")]


def test_a_spike_in_one_of_very_many_micro_batches_is_kept():
    model = nn.Sequential(nn.Linear(32, 4))
    with watch(model) as watcher:
        for step in range(3):
            for part in range(230):
                model(torch.randn(2, 32) * (1e4 if (step, part) == (2, 3) else 1)).sum().backward()
            watcher.step()
    assert events_of(watcher) == [("spike", 2, "0", "activation")]


def test_an_exponential_behind_a_spike_does_not_take_the_blame():
    finder = SpikeFinder()
    for step in range(21):
        values = (200, 1e16) if step == 20 else (2, 3)
        found = finder.observe(step, [*map(Size, ["encoder", "decoder"], ["output"] * 2, values)])
    assert found[0].layer == "encoder"


def test_steps_with_another_backward_pass_and_a_scaler_of_ones_own_are_no_spikes():
    model = nn.Linear(32, 4)
    for scaler in (None, True):
        with watch(model, scaler=scaler) as watcher:
            for step in range(25):
                model.zero_grad()
                for _ in range(3 if step == 20 and not scaler else 1):
                    scale = 4 if step >= 20 and scaler else 1
                    (model(torch.randn(256, 32)).square().mean() * scale).backward()
                watcher.step()
        assert watcher.events == []


def test_results_that_grow_towards_large_targets_are_no_spike():
    finder = SpikeFinder()
    for step, size in enumerate(1.3**n for n in range(46)):
        assert not finder.observe(step, [Size("head", "output", size)], (2e5 - size) ** 2)


def test_an_outlier_in_the_batch_is_the_origin_though_a_layer_rises_a_little_more():
    finder = SpikeFinder()
    for step, (batch, made, loss) in enumerate([(40, 40, 500)] * 40 + [(110, 125, 2e4)]):
        forward = [Size("0", "activation", batch, is_input=True), Size("0", "output", made)]
        found = finder.observe(step, forward, loss)
    assert found[0].tensor == "activation" and "Check this batch" in found[0].explanation


def test_a_mask_that_comes_now_and_then_is_no_spike():
    class Masking(nn.Module):
        def forward(self, x):
            return x.masked_fill(x > 3, torch.finfo(x.dtype).min)

    model = nn.Sequential(Masking(), nn.Softmax(-1), nn.Linear(32, 4))
    batch = lambda step: torch.randn(4, 32).clamp(max=2) + 2 * (step == 15)  # noqa: E731
    assert train(model, 20, batch=batch).events == []


@pytest.mark.parametrize("first_nan", [True, False])
def test_growth_by_1e14_without_a_jump_heads_the_page(tmp_path, first_nan):
    model = Net(depth=0)
    grow = lambda step: model.stem.weight.data.mul_(1.5)  # noqa: E731
    options = {"config": logging(["output"], ["cur_amax"]), "first_nan": first_nan}
    train(model, 80, grow, loss=lambda y: y.tanh().sum() * 0, log_dir=tmp_path, **options)
    log = numgap.load_log(tmp_path)
    assert log.series("stem", "output", "cur_amax")[79] > 1e14
    [event] = log.events
    assert (event.kind, event.layer, event.step < 25) == ("spike", "stem", True)
    assert "grown" in event.explanation


def sizes(seed, noise, trend, count=150):
    draw = random.Random(seed)
    return [3 * math.exp(trend * step + draw.gauss(0, noise)) for step in range(count)]


def spike_steps(values):
    finder = SpikeFinder()
    return [n for n, x in enumerate(values) if finder.observe(n, [Size("a", "output", x)], x)]


@given(st.integers(0, 999), st.floats(0, 0.5), st.floats(-0.03, 0.01))
def test_noise_and_a_slow_trend_are_no_spike(seed, noise, trend):
    assert spike_steps(sizes(seed, noise, trend)) == []


@given(st.integers(0, 999), st.floats(0, 0.5), st.integers(3, 149), st.floats(1e3, 1e30))
def test_a_thousandfold_value_is_one_at_any_step(seed, noise, step, factor):
    values = sizes(seed, noise, 0)
    values[step] *= factor
    assert spike_steps(values) == [step]


@given(st.lists(st.floats() | st.sampled_from([0.0, 1.0, 1e308, 5e-324]), max_size=40))
def test_no_values_make_it_fail(values):
    assert set(spike_steps(values)) <= {n for n, x in enumerate(values) if n}
