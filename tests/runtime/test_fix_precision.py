"""The search for a precision that meets a bar, checked on the real runtime."""

import json

import pytest
import torch
from support import Composed, run_numgap
from torch import nn

import numgap
from numgap.numerics.metrics import measure


def actions(result):
    return [(change.module, change.action) for change in result.changes]


def xnnpack_quantizer(**options):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

    config = xnnpack.get_symmetric_quantization_config(**options)
    return xnnpack.XNNPACKQuantizer().set_global(config)


def lower(exported):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    return to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])


class Spiky(nn.Module):
    """One row of `middle`'s input is far larger than the others."""

    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = (nn.Linear(64, 64) for _ in range(3))

    def forward(self, x):
        x = self.first(x).tanh()
        x = torch.cat([x[:1].sinh().sinh().sinh().sinh().sinh(), x[1:]])
        return self.last(self.middle(x).tanh())


def spiky():
    torch.manual_seed(0)
    model = Spiky().eval()
    model.first.weight.data *= 2
    return model, [(torch.randn(32, 64),) for _ in range(8)]


def linear_only():
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
    return xnnpack.XNNPACKQuantizer().set_operator_type(torch.ops.aten.linear.default, config)


@pytest.fixture(scope="module")
def repaired(tmp_path_factory):
    model, samples = spiky()
    folder = tmp_path_factory.mktemp("repaired")
    options = {"samples": samples, "quantizer": linear_only(), "min_snr": 25, "out": folder}
    return numgap.fix(model, samples[0], target="xnnpack", **options), folder


def test_the_layer_with_outliers_gets_a_range_for_each_row(repaired):
    result, _ = repaired
    assert result.repaired and result.before_snr_db < 23 and result.after_snr_db >= 25
    assert actions(result) == [("middle", "quantize_dynamically")] and result.builds == 2
    assert [step.built for step in result.trade_offs] == [True, False, True]


def test_the_quality_is_that_of_the_samples_that_were_held_out(repaired):
    from executorch.runtime import Runtime

    result, folder = repaired
    model, samples = spiky()
    program = Runtime.get().load_program(folder / "model.pte")
    method = program.load_method("forward")
    assert result.held_out == [3, 7]
    pairs = [(model(*samples[n]).detach(), method.execute(samples[n])[0].clone()) for n in (3, 7)]
    assert measure(pairs).snr_db == pytest.approx(result.after_snr_db, abs=0.01)


def test_one_call_builds_the_same_program_in_a_script(repaired):
    _, folder = repaired
    model, samples = spiky()
    # Calibration would see it.
    samples[3] = (1000 * samples[3][0],)
    exported = torch.export.export(model, samples[0])
    options = {"samples": samples, "quantizer": linear_only(), "lower": lower}
    edge = numgap.apply_recipe(folder / "recipe.yaml", exported, **options)
    assert edge.to_executorch().buffer == (folder / "model.pte").read_bytes()


def test_compare_applies_the_recipe(repaired):
    result, folder = repaired
    model, samples = spiky()
    options = {"samples": samples, "quantizer": linear_only(), "recipe": folder / "recipe.yaml"}
    again = numgap.compare(model, samples[0], target="xnnpack", **options)
    assert again.cached and again.snr_db == pytest.approx(result.after_snr_db, abs=2)


@pytest.mark.parametrize(
    ("edit", "options", "message"),
    [
        (lambda m: setattr(m, "middle", nn.Sequential(m.middle)), {}, "runs no operator"),
        (lambda m: setattr(m, "last", m.middle), {}, "parameters"),
        (lambda m: m.middle.register_forward_hook(again), {}, "expects 1 of linear in the module"),
        (lambda m: None, {"target": "portable"}, "not for portable"),
        (lambda m: None, {"quantizer": None}, "Give that quantizer"),
        (lambda m: None, {"quantizer": None, "quantize": "int8"}, "not for int8"),
    ],
)
def test_a_recipe_that_no_longer_fits_is_refused(repaired, edit, options, message):
    model, samples = spiky()
    edit(model)
    options = {"target": "xnnpack", "quantizer": linear_only()} | options
    with pytest.raises(numgap.InputError, match=message):
        numgap.compare(model, samples[0], recipe=repaired[1], **options)


def again(layer, inputs, output):
    return nn.functional.linear(output, layer.weight)


def test_only_the_weights_that_matter_are_widened():
    def forward(model, x):
        return model.loud(x) + 0.01 * model.quiet(x)

    model = Composed(forward, loud=nn.Linear(64, 64), quiet=nn.Linear(64, 64))
    narrow = xnnpack_quantizer(is_per_channel=True, is_dynamic=True, weight_qmin=-8, weight_qmax=7)
    result = numgap.fix(model, torch.randn(8, 64), target="xnnpack", quantizer=narrow, min_snr=38)
    assert result.repaired and actions(result) == [("loud", "widen_weights")]
    assert result.after_bytes - result.before_bytes == pytest.approx(64 * 64 / 2, rel=0.2)


def test_a_range_that_is_far_too_wide_is_set_anew():
    # The observer's smallest step is larger than these values.
    model = Composed(lambda model, x: model.a(x * 1e-3) + model.b(x * 1e-3).sin(), **convolutions())
    x = torch.randn(1, 8, 8, 8)
    result = numgap.fix(model, x, target="xnnpack", quantize="int8", min_snr=25)
    assert result.repaired and result.before_snr_db < 20 and result.builds == 2
    assert {change.action for change in result.changes} == {"set_range"}


def convolutions():
    return {name: nn.Conv2d(8, 8, 3, groups=2, bias=False) for name in "ab"}


def test_a_bar_out_of_reach_keeps_the_best_result(tmp_path):
    (tmp_path / "model.py").write_text(
        "import torch\n"
        "def build():\n"
        "    torch.manual_seed(0)\n"
        "    return torch.nn.Linear(8, 8).eval(), (torch.randn(4, 8),)\n"
    )
    command = ["fix", "model.py", "--target", "bf16", "--min-snr", 90, "--out", "out", "--json"]
    done = run_numgap(*command, cwd=tmp_path)
    result = json.loads(done.stdout)
    assert done.returncode == 1 and "out of reach" in result["summary"]
    assert result["before_snr_db"] < result["after_snr_db"] < 90 and result["builds"] == 2
    assert [(c["module"], c["action"]) for c in result["changes"]] == [("", "keep_fp32")]
    assert (tmp_path / "out" / "recipe.yaml").exists()


def cancelling():
    """Subtracts two nearly equal tensors, after a large layer that hardly matters."""

    def forward(model, x):
        x = model.large(x)
        return model.head((x + 40) - 40)

    return Composed(forward, large=nn.Linear(256, 32), head=nn.Linear(32, 8)), torch.randn(16, 256)


def test_half_precision_widens_only_the_operators_that_lose():
    model, x = cancelling()
    result = numgap.fix(model, x, target="bf16", min_snr=40)
    assert result.repaired and result.before_snr_db < 25
    assert [(change.module, change.ops) for change in result.changes] == [("", ["add", "sub"])]
    assert numgap.fix(model, x, target="bf16").recipe == result.recipe


def test_the_bar_can_be_the_users_metric():
    model, x = cancelling()

    def largest_error(reference, output):
        return (reference - output).abs().max()

    result = numgap.fix(model, x, target="bf16", metric=largest_error, max_metric=0.02)
    assert result.repaired and result.after_metric <= 0.02 < result.before_metric
    with pytest.raises(numgap.InputError, match="the model has none"):
        numgap.fix(model, x, target="bf16", min_metric=1)


def test_size_and_latency_choose_different_layers():
    """Two layers lose alike. One has many weights, and the other does much work with few."""

    def forward(model, x, y):
        return torch.cat([model.big(x).flatten(), model.busy(y).flatten() / 8])

    model = Composed(forward, big=nn.Linear(256, 256), busy=nn.Linear(16, 16))
    inputs = torch.randn(1, 256), torch.randn(1024, 16)
    for objective, layer in [("size", "busy"), ("latency", "big")]:
        # Under autocast the weights stay in float32, so no change costs any bytes.
        options = {"target": "fp16", "autocast": objective == "latency"}
        bar = numgap.compare(model, inputs, **options).snr_db + 0.7
        result = numgap.fix(model, inputs, min_snr=bar, optimize=objective, **options)
        assert result.repaired and {change.module for change in result.changes} - {""} == {layer}


def test_an_error_without_a_gradient_is_found():
    def forward(model, x):
        return model.table(model.router((x + 60) - 60).argmax(-1))

    model = Composed(forward, router=nn.Linear(16, 8), table=nn.Embedding(8, 16))
    result = numgap.fix(model, torch.randn(64, 16), target="bf16", min_snr=30)
    assert result.repaired and result.before_snr_db < 15
