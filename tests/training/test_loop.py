"""The loss and the optimizer in the log, steps that follow the optimizer, and reruns."""

import copy
import errno
import math
import shutil

import pytest
import torch
from torch import nn
from watching import Net, events_of, logging, loss_of, section, table, train, watch

import numgap
from numgap.results.training import log_writer


def adam(model, **options):
    return torch.optim.AdamW(model.parameters(), 1e-3, **options)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("scale", [None, 1024.0])
def test_the_rows_are_what_plain_torch_gives(fused, scale):
    model, x = Net(), torch.randn(6, 32)
    twin, optimizer = copy.deepcopy(model), adam(model, fused=fused)
    scaler = torch.amp.GradScaler("cpu", scale or 1, enabled=bool(scale))
    with watch(model) as watcher:
        for part in x.chunk(2):
            scaler.scale(loss_of(model(part)) / 2).backward()
        scaler.step(optimizer)
        scaler.update()
        logged = table(watcher.step())
    (loss := loss_of(twin(x)) / 2).backward()
    state, weight = optimizer.state[model.head.weight], twin.head.weight
    expected = {
        ("", "loss", "value"): loss,
        ("", "lr", "value"): torch.tensor(1e-3),
        ("", "backward", "passes"): torch.tensor(2),
        ("", "grad", "total_norm"): nn.utils.get_total_norm([p.grad for p in twin.parameters()]),
        ("head", "grad", "l2_norm"): weight.grad.norm(),
        ("head", "grad.bias", "cur_amax"): twin.head.bias.grad.abs().max(),
        ("head", "update", "ratio"): (model.head.weight - weight).norm() / weight.norm(),
        ("head", "exp_avg_sq", "rms"): state["exp_avg_sq"].square().mean().sqrt(),
    }
    found = {key: logged[key] for key in expected}
    assert found == pytest.approx({key: value.item() for key, value in expected.items()}, 1e-4)
    assert logged.get(("", "loss_scale", "value")) == scale


def test_the_gradient_is_the_clipped_one_also_through_a_closure():
    model = Net()
    optimizer = adam(model)

    def closure():
        loss_of(model(torch.randn(4, 32))).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)

    with watch(model) as watcher:
        optimizer.step(closure)
        assert table(watcher.step())["", "grad", "total_norm"] == pytest.approx(0.25, 1e-4)


def test_a_large_weight_is_sampled_and_says_so_and_a_config_gets_the_whole(tmp_path):
    model = nn.Sequential(nn.Linear(32, 600))
    before, optimizer = model[0].weight.detach().clone(), adam(model)
    config = logging(["update", "exp_avg", "grad"], ["l2_norm"])
    train(model, 1, optimizer=optimizer, config=config, log_dir=tmp_path)
    logged, change = table(numgap.load_log(tmp_path).rows), model[0].weight.detach() - before
    assert logged["0", "update", "l2_norm"] == pytest.approx(change.norm().item(), 1e-5)
    ratio = (change.norm() / before.norm()).item()
    assert logged["0", "update", "sampled_ratio"] == pytest.approx(ratio, 0.05)
    average = optimizer.state[model[0].weight]["exp_avg"]
    assert logged["0", "exp_avg", "l2_norm"] == pytest.approx(average.norm().item(), 1e-5)


def test_with_a_config_the_log_has_the_loss_and_the_sinks_do_not(tmp_path):
    rows = []
    train(
        Net(), 3, config=logging(["output"], ["max"], freq=2), log_dir=tmp_path, sinks=rows.extend
    )
    assert {row.tensor for row in rows} == {"output"}
    assert list(numgap.load_log(tmp_path).series("", "loss", "value")) == [0, 1, 2]


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.LBFGS, torch.optim.Adafactor])
def test_training_stays_bit_identical_and_every_wrapper_is_taken_off(kind):
    def patched():
        return torch.autograd._engine_run_backward, torch.amp.GradScaler.scale

    def run(model):
        optimizer = kind(model.parameters(), lr=1e-2)
        for step in range(3):
            x = torch.randn(4, 32, generator=torch.Generator().manual_seed(step))

            def closure(x=x):
                optimizer.zero_grad()
                (loss := loss_of(model(x))).backward()
                return loss

            optimizer.step(closure)
        return list(model.parameters())

    model, originals = Net(), patched()
    plain = run(copy.deepcopy(model))
    with pytest.warns(UserWarning, match="follow"), watch(model):
        assert all(map(torch.equal, run(model), plain))
    assert patched() == originals


def test_a_compiled_optimizer_is_watched():
    model = Net(depth=0)
    optimizer = adam(model)
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    rows = []
    train(model, 2, optimizer=optimizer, sinks=rows.extend)
    assert [row.step for row in rows if (row.layer, row.tensor) == ("head", "update")] == [0, 1]


def loop(model, optimizers, steps, end=lambda: None):
    for _ in range(steps):
        for optimizer in optimizers:
            optimizer.zero_grad()
            loss_of(model(torch.randn(4, 32))).backward()
            optimizer.step()
        end()


def losses_in(folder):
    return list(numgap.load_log(folder).series("", "loss", "value"))


def test_without_step_the_steps_follow_the_optimizer(tmp_path):
    model = Net()
    with pytest.warns(UserWarning, match="followed the optimizer"), watch(model, log_dir=tmp_path):
        loop(model, [torch.optim.SGD(model.head.parameters(), 1e-3)], 4)
    assert list(numgap.load_log(tmp_path).series("stem", "activation", "max")) == [0, 1, 2, 3]


@pytest.mark.filterwarnings("ignore:numgap. The watcher's step")
@pytest.mark.parametrize("calls_step", [False, True])
def test_two_optimizers_take_their_turns_within_one_step(tmp_path, calls_step):
    model = Net()
    optimizers = [adam(model.head), adam(model.stem)]
    with watch(model, log_dir=tmp_path) as watcher:
        loop(model, optimizers, 3, watcher.step if calls_step else lambda: None)
    assert numgap.load_log(tmp_path).series("", "backward", "passes") == {0: 2, 1: 2, 2: 2}


@pytest.mark.filterwarnings("error")
def test_a_pass_between_the_update_and_the_first_step_does_not_shift_the_steps(tmp_path):
    model = Net()
    with watch(model, log_dir=tmp_path) as watcher:
        loop(model, [adam(model)], 3, lambda: (model(torch.randn(4, 32)), watcher.step()))
    assert (losses_in(tmp_path), watcher.current_step) == ([0, 1, 2], 3)


@pytest.mark.filterwarnings("ignore:numgap. The watcher's step")
def test_a_step_that_the_scaler_skips_is_followed_too():
    model, scaler = Net(), torch.amp.GradScaler("cpu", 2.0**19)
    optimizer, skipped = adam(model), []
    with watch(model) as watcher:
        for step in range(8):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(model(torch.randn(4, 32)))
            scale = scaler.get_scale()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            skipped += [step] * (scaler.get_scale() < scale)
    assert (watcher.current_step, watcher.overflow_steps) == (8, skipped)
    assert skipped[:2] == [0, 1]


def test_a_loop_that_calls_step_after_several_updates_keeps_its_own_count(tmp_path):
    model = Net()
    optimizer = adam(model)
    with pytest.warns(UserWarning, match="several"), watch(model, log_dir=tmp_path) as watcher:
        for step in range(3):
            loop(model, [optimizer], 5)
            if step == 0:
                model(torch.full((1, 32), math.nan))
            watcher.step()
            assert watcher.current_step == step + 1
    log = numgap.load_log(tmp_path)
    assert log.series("", "backward", "passes") == {0: 1, 1: 5, 2: 5}
    assert (log.first_nan.step, [event.step for event in watcher.events]) == (0, [0])


@pytest.mark.filterwarnings("ignore:numgap. The watcher's step")
def test_steps_follow_master_weights_and_wait_for_no_optimizer_that_is_left_over(tmp_path):
    model = Net()
    with watch(model, log_dir=tmp_path / "master"):
        loop(model, [torch.optim.SGD([torch.zeros(1, requires_grad=True)])], 3)
    assert losses_in(tmp_path / "master") == [0, 1, 2]

    for name, steps in (("", range(10)), ("stem", [0, 8, 9])):
        model = Net()
        optimizers = adam(model.get_submodule(name)), adam(model.head)
        with watch(model, log_dir=tmp_path / f"old{name}"):
            loop(model, optimizers[1:], 10)
        assert losses_in(tmp_path / f"old{name}") == list(steps)


def test_without_steps_or_an_optimizer_nothing_piles_up():
    model = nn.Linear(2, 2)
    with pytest.warns(UserWarning, match="pooled into one step"), watch(model) as watcher:
        for number in range(2050):
            model(torch.full((1, 2), float(number))).sum().backward()
        assert watcher._guard.position < 200
        assert table(watcher.step())["", "activation", "mean"] == pytest.approx(1024.5)
        for number in range(600):
            model(torch.full((1, 2), math.nan if number % 50 == 7 else 1.0)).sum().backward()
        assert watcher._guard.position < 500
        watcher.step()
    assert watcher.first_nan.origin == "input"


def rerun(folder, seed, steps=3, weights=None, **options):
    torch.manual_seed(seed)
    model = Net()
    if weights is not None:
        model.load_state_dict(weights)
    return model, train(model, steps, optimizer=adam(model), log_dir=folder, **options)


@pytest.mark.parametrize(("seed", "options"), [(0, {}), (1, {}), (0, {"start_step": 0})])
def test_a_script_that_is_run_again_is_a_new_run_and_the_old_one_is_kept(tmp_path, seed, options):
    rerun(tmp_path, 0, batch=lambda step: torch.randn(4, 32) / (step != 2))
    rerun(tmp_path, seed, 4, **options)
    log = numgap.load_log(tmp_path)
    assert (log.first_nan, log.events, losses_in(tmp_path)) == (None, [], [0, 1, 2, 3])
    [old] = log.earlier_runs
    assert numgap.load_log(old).first_nan.step == 2
    assert numgap.diff_logs(old, tmp_path).parting.step == (0 if seed else 2)
    rerun(tmp_path, seed)
    assert [run.name for run in numgap.load_log(tmp_path).earlier_runs] == ["1", "2"]


def test_the_same_seed_with_weights_of_another_scale_is_a_new_run(tmp_path):
    torch.manual_seed(0)
    halved = {name: weight / 2 for name, weight in Net().state_dict().items()}
    rerun(tmp_path, 0)
    assert rerun(tmp_path, 0, weights=halved)[1].current_step == 3


@pytest.mark.parametrize("saved_after", [2, 6])
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_run_from_a_checkpoint_continues_its_log(tmp_path, saved_after, is_killed):
    checkpoint, folder = rerun(None, 0, saved_after)[0].state_dict(), tmp_path / "log"
    copy_out = lambda step: step == 6 and shutil.copytree(folder, tmp_path / "killed")  # noqa: E731
    rerun(folder, 0, 7 if is_killed else 6, plant=copy_out)
    folder = tmp_path / "killed" if is_killed else folder
    rerun(folder, 5, 2, checkpoint)
    assert (losses_in(folder), numgap.load_log(folder).earlier_runs) == (list(range(8)), [])


def test_a_full_disk_stops_the_log_and_not_the_training(tmp_path):
    def fill(step):
        if step == 2:
            [writer] = log_writer._writers.values()
            writer._file.close()
            writer._file = open("/dev/full", "ab", buffering=0)  # noqa: PTH123, SIM115

    batch, rows = lambda step: torch.randn(4, 32) / (step != 4), []
    with pytest.warns(UserWarning, match="log stops at step 2.*No space left") as caught:
        watcher = train(Net(), 6, fill, batch, log_dir=tmp_path, sinks=rows.extend)
    assert (len(caught), losses_in(tmp_path), rows[-1].step) == (1, [0, 1], 5)
    assert events_of(watcher)[0][:2] == ("nonfinite", 4)


def test_a_sink_that_fails_is_dropped():
    def upload(rows):
        raise OSError(errno.ENETDOWN, "Network is down")

    with pytest.warns(UserWarning, match="sink stops at step 0.*Network is down"):
        assert train(Net(), 3, sinks=upload).current_step == 3


class FailsLater(numgap.Feature):
    def inspect(self, tensor, context):
        return {"ratio": 1 / (2 - context.step)}


def test_a_feature_that_fails_after_the_first_step_is_dropped():
    rows, config = [], section(FailsLater={"tensors": ["gradient"]})
    with pytest.warns(UserWarning, match="FailsLater stops there.*ZeroDivisionError"):
        train(nn.Linear(32, 4), 5, config=config, sinks=rows.extend)
    assert [row.step for row in rows] == [0, 1]


def base_logger(*tensors):
    logger = {"enabled": True, "tensors": list(tensors), "stats": ["max"]}
    return {"s": {"enabled": True, "layers": {"layer_types": ["all"]}, "LogTensorStats": logger}}


def test_a_tensor_that_will_never_be_logged_is_an_error():
    with pytest.raises(numgap.InputError, match="never see 'attention_logits'"):
        watch(nn.Linear(4, 4), base_logger("update", "attention_logits", "exp_avg_sq"))
    with pytest.raises(numgap.InputError, match="Did you mean 'update'"):
        watch(nn.Linear(4, 4), base_logger("updates"))
    with pytest.raises(numgap.InputError, match=r"never seen the tensor 'logits'.*inspect"):
        train(Net(), config=base_logger("logits"))
    with pytest.warns(UserWarning, match="never seen the tensor 'exp_avg'. No optimizer"):
        train(Net(), config=base_logger("exp_avg"))


def accumulated(folder, parts, dtype=None, forgets=False, rate=0.1, scale=None):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True), Net(depth=0)
    )
    optimizer = torch.optim.SGD(model.parameters(), rate)
    scaler = torch.amp.GradScaler("cpu", scale or 1, enabled=bool(scale))
    with watch(model, logging(), log_dir=folder) as watcher:
        for _ in range(4):
            optimizer.zero_grad()
            for part in torch.randn(8, 5, 32).chunk(parts):
                optimizer.zero_grad() if forgets else None
                with torch.autocast("cpu", dtype, enabled=dtype is not None):
                    loss = model(part).float().square().mean() / parts
                scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            watcher.step()
    return folder


@pytest.mark.parametrize(("dtype", "rtol"), [(None, 1e-3), (torch.bfloat16, 3e-2)])
def test_right_accumulation_agrees_and_a_misplaced_zero_grad_parts(tmp_path, dtype, rtol):
    one, right = accumulated(tmp_path / "one", 1, dtype), accumulated(tmp_path / "right", 4, dtype)
    wrong = accumulated(tmp_path / "wrong", 4, dtype, forgets=True)
    same = numgap.diff_logs(one, right)
    assert (same.parting, same.rtol, same.first_inexact is None) == (None, rtol, False)
    assert "4 backward passes" in same.notes[-1]
    for other in (one, right):
        diff = numgap.diff_logs(other, wrong)
        assert (diff.parting.step, diff.parting.tensor.partition(".")[0]) == (0, "grad")
        assert "zero_grad" in diff.explanation


def test_without_an_optimizer_the_gradients_are_compared_as_the_step_leaves_them(tmp_path):
    def run(name, parts, forgets=False):
        torch.manual_seed(1)
        model = nn.Linear(16, 4)
        with watch(model, logging(["wgrad"], ["l2_norm"]), log_dir=tmp_path / name) as watcher:
            for part in torch.randn(8, 16).chunk(parts):
                model.zero_grad() if forgets else None
                (model(part).square().mean() / parts).backward()
            watcher.step()
        return tmp_path / name

    one, right, wrong = run("one", 1), run("right", 2), run("wrong", 2, True)
    assert numgap.diff_logs(one, right).parting is None
    assert numgap.diff_logs(right, wrong).parting.tensor == "grad"


def test_a_loss_scale_is_no_difference_and_a_learning_rate_explains_one(tmp_path):
    plain = accumulated(tmp_path / "plain", 1)
    assert numgap.diff_logs(plain, accumulated(tmp_path / "scaled", 1, scale=512)).parting is None
    diff = numgap.diff_logs(plain, accumulated(tmp_path / "fast", 1, rate=0.3))
    assert diff.parting.step == 1
    assert "learning rate differed at step 0: 0.1 against 0.3" in diff.explanation


def test_a_learning_rate_that_differs_is_the_explanation_where_a_gradient_parts_first(tmp_path):
    slow, fast = (accumulated(tmp_path / str(x), 1, torch.bfloat16, rate=x) for x in (0.01, 0.03))
    explanation = numgap.diff_logs(slow, fast).explanation
    assert "learning rate differed at step 0" in explanation
    assert "zero_grad" not in explanation


@pytest.mark.parametrize("start_step", [0, 2])
def test_accumulation_agrees_on_idle_steps_and_on_a_tensor_without_a_batch(tmp_path, start_step):
    for parts in (1, 4):
        torch.manual_seed(0)
        model = nn.ModuleList([nn.Linear(4, 2), nn.Linear(1, 2)])
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        config = logging(["activation"], ["max", "std", "l2_norm"], start_step=start_step)
        with watch(model, config, log_dir=tmp_path / str(parts)) as watcher:
            for _ in range(4):
                optimizer.zero_grad()
                for x in torch.randn(8, 1, 4).chunk(parts):
                    position = model[1](torch.tensor([[0.0], [1.0]]))
                    (model[0](x) + position).square().mean().backward()
                for parameter in model.parameters():
                    parameter.grad /= parts
                optimizer.step()
                watcher.step()
    assert numgap.diff_logs(tmp_path / "1", tmp_path / "4").parting is None


def test_a_model_with_lazy_weights_is_a_new_run(tmp_path):
    for _ in range(2):
        watcher = train(nn.LazyLinear(4), 2, log_dir=tmp_path)
    assert (watcher.current_step, len(numgap.load_log(tmp_path).earlier_runs)) == (2, 1)


def test_a_replay_has_the_gradient_of_a_penalty_on_the_weights(tmp_path):
    model = nn.Linear(32, 4)
    loss = lambda y: loss_of(y) + (model.bias * 0).sum().sqrt() + model.weight.square().sum()  # noqa: E731
    train(model, 1, loss=loss, log_dir=tmp_path, keep_failing_steps=True)
    fresh = nn.Linear(32, 4)
    numgap.replay(tmp_path, fresh)
    torch.testing.assert_close(fresh.weight.grad, model.weight.grad)
    assert fresh.bias.grad.isnan().all()


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Linear(32, 4)

    def forward(self, batch, *, floor):
        hidden = nn.functional.dropout(self.norm(self.first(batch["x"])), 0.5)
        return {"y": self.last((hidden.square() + floor).sqrt())}


def test_a_failing_step_is_kept_and_replays_bit_for_bit(tmp_path):
    model, seen = Noisy(), []
    optimizer = adam(model)
    with watch(model, log_dir=tmp_path, keep_failing_steps=True) as watcher:
        for step in range(5):
            optimizer.zero_grad()
            for _ in range(2):
                with torch.autocast("cpu", torch.bfloat16):
                    output = model({"x": torch.randn(4, 32)}, floor=float(step != 3))
                (output["y"].float() - torch.randn(4, 4)).square().sum().backward()
                seen += [output["y"]] * (step == 3)
            seen += [model.last.weight.grad.clone()] * (step == 3)
            optimizer.step()
            watcher.step()
    assert model.first.weight.isnan().all()
    assert [path.name for path in (tmp_path / "kept_steps").iterdir()] == [
        "step_000003.safetensors"
    ]
    fresh, state = Noisy().eval(), torch.get_rng_state()
    with watch(fresh) as again:
        outputs = numgap.replay(tmp_path, fresh)
    replayed = [*(output["y"] for output in outputs), fresh.last.weight.grad]
    assert all(map(torch.equal, replayed, seen))
    assert torch.equal(state, torch.get_rng_state())
    assert (again.first_nan.op, again.first_nan.source) == (
        "SqrtBackward0",
        watcher.first_nan.source,
    )
    numgap.replay(tmp_path, fresh, lambda output: 0 * output["y"].sum(), step=3)
    assert not fresh.last.weight.grad.any()


def test_a_compiled_models_step_is_kept_too(tmp_path):
    model = torch.compile(Net(depth=0), backend="aot_eager", fullgraph=True)
    batch = lambda step: torch.randn(4, 32) * (1e4 if step == 2 else 1)  # noqa: E731
    train(model, 3, batch=batch, log_dir=tmp_path, keep_failing_steps=True)
    numgap.replay(tmp_path, fresh := Net(depth=0))
    torch.testing.assert_close(fresh.head.weight.grad, model.head.weight.grad)


def test_what_cannot_be_replayed_is_refused_before_the_model_changes(tmp_path):
    model = Net()
    with pytest.raises(numgap.InputError, match="needs a log_dir"):
        watch(model, keep_failing_steps=True)
    with pytest.raises(numgap.InputError, match="no kept step"):
        numgap.replay(tmp_path, model)
    train(
        model,
        1,
        batch=lambda _: torch.full((1, 32), math.nan),
        log_dir=tmp_path,
        keep_failing_steps=True,
    )
    with pytest.raises(numgap.InputError, match=r"Choose from \[0\]"):
        numgap.replay(tmp_path, model, step=4)
    other = Net(depth=3)
    before = other.stem.weight.clone()
    with pytest.raises(numgap.InputError, match=r"blocks\.2.*Build the model as the run did"):
        numgap.replay(tmp_path, other)
    assert torch.equal(before, other.stem.weight)
    with pytest.raises(numgap.InputError, match="Cannot read"):
        numgap.replay(tmp_path / "stats.jsonl", model)
