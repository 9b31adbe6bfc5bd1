"""The analysis on traces with planted errors, where the right answer is known exactly."""

import math

import pytest
import torch
import torch.nn.functional as F
from planting import faults, float_program, planted
from support import Composed, int8_program
from torch import nn

from numgap.analysis.attribute import shares
from numgap.ir.graph import Role


@pytest.fixture
def x():
    return torch.randn(16, 16)


@pytest.fixture
def chain(x):
    layers = {"a": nn.Linear(16, 16), "b": nn.Linear(16, 16)}
    return float_program(lambda self, x: self.b(self.a(x).tanh()).sigmoid(), x, **layers)


class TestNoiseFloor:
    @pytest.mark.parametrize(("size", "is_fault"), [(2e-7, False), (2e-5, True)])
    def test_a_small_error_is_a_fault_once_rounding_cannot_explain_it(
        self, chain, x, size, is_fault
    ):
        found = planted(chain, x, changes={"tanh": lambda y, _: y * (1 + size)})
        assert faults(found) == [("tanh", "kernel")] * is_fault

    def test_a_long_sum_in_another_order_is_no_fault(self):
        x = torch.full((200_000,), 0.1)
        in_turn = torch.from_numpy(x.numpy().cumsum(dtype="float32")[-1:]).reshape(())
        assert abs(in_turn / x.sum() - 1) > 1e-4
        program = float_program(lambda _, x: x.sum(), x)
        assert not faults(planted(program, x, changes={"sum_1": lambda *_: in_turn}))

    def test_a_one_pass_variance_is_a_loss_and_no_fault(self, x):
        def one_pass(_, values):
            x = values["inputs_0"]
            mean = x.mean(-1, keepdim=True)
            return (x - mean) / (x.square().mean(-1, keepdim=True) - mean**2 + 1e-5).sqrt()

        x = x + 200
        program = float_program(lambda _, x: F.layer_norm(x, (16,)), x)
        found = planted(program, x, changes={"layer_norm": one_pass})
        assert [(f.cause, f.fault) for f in found.findings] == [("rounding", False)]

    def test_a_mask_does_not_hide_a_fault_in_the_other_scores(self, x):
        mask = torch.full((16, 16), -1e9).triu(1)
        program = float_program(lambda _, x, mask: (x + mask).softmax(-1), x, mask)
        found = planted(program, x, mask, changes={"add": lambda y, _: y + 0.01 * x})
        assert faults(found) == [("add", "kernel")]

    def test_ties_may_be_sorted_either_way(self):
        x = torch.tensor([[3.0, 0.0, 0.0, -1.0]])
        program = float_program(lambda _, x: x.argsort(), x)
        swapped = {"argsort": lambda y, _: y[:, [0, 2, 1, 3]]}
        assert not faults(planted(program, x, changes=swapped))
        x = torch.tensor([[3.0, 0.5, 0.0, -1.0]])
        assert faults(planted(program, x, changes=swapped))

    def test_rounding_halves_the_other_way_is_a_fault(self):
        x = torch.tensor([0.5, 1.5, 2.5, 3.2])
        program = float_program(lambda _, x: x.round(), x)
        assert faults(planted(program, x, changes={"round_1": lambda *_: (x + 0.5).floor()}))

    @pytest.mark.parametrize(("steps", "is_fault"), [(1, False), (3, True)])
    def test_an_integer_kernel_may_be_one_step_off(self, x, steps, is_fault):
        program = int8_program(nn.Linear(16, 16), x)
        last = program.graph.with_role(Role.QDQ)[-1]

        def nudge(y, values):
            y = y.clone()
            exact = values[last.inputs[0]]
            y[0, 0] += steps * last.qdq.qparams(y).scale * (exact - y)[0, 0].sign()
            return y

        found = planted(program, x, changes={last.name: nudge}, hidden={"linear"})
        assert bool(faults(found)) == is_fault


class TestReadings:
    def test_a_misread_tensor_is_unmatched_and_not_blamed(self, chain, x):
        found = planted(chain, x, misread={"linear": torch.t, "tanh": torch.t})
        assert not found.findings
        assert [entry.partition(":")[0] for entry in found.unmatched] == ["linear", "tanh"]

    def test_a_misreading_does_not_hide_a_real_fault(self, chain, x):
        doubled = {"sigmoid": lambda y, _: y * 2}
        found = planted(chain, x, misread={"linear": torch.t}, changes=doubled)
        assert faults(found) == [("sigmoid", "kernel")]

    def test_the_targets_sign_of_zero_is_what_the_next_operator_got(self, x):
        program = float_program(lambda _, x: torch.atan2(x.relu(), -x.abs()), x)
        signed = {"relu": lambda y, _: y.where(y > 0, -0.0)}
        assert not faults(planted(program, x, changes=signed))

    def test_shapes_never_broadcast(self, chain, x):
        found = planted(chain, x, misread={"tanh": lambda y: y[:1]})
        assert found.unmatched == [
            "tanh: its shape is [1, 16] in the target and [16, 16] in the reference"
        ]

    def test_an_output_of_another_shape_is_a_fault_without_figures(self, chain, x):
        found = planted(chain, x, changes={"output[0]": lambda y, _: y[:1]})
        assert faults(found) == [("output[0]", "unknown")]
        assert math.isnan(found.sites[-1].local.snr_db) and found.attribution.method == "none"


class TestCauses:
    def test_a_span_of_several_operators_without_evidence_is_unknown(self, chain, x):
        found = planted(chain, x, changes={"tanh": lambda y, _: y**3}, hidden={"linear"})
        assert faults(found) == [("tanh", "unknown")]
        assert found.findings[0].ops == ["aten.linear", "aten.tanh"]

    def test_values_in_the_wrong_places(self, chain, x):
        assert faults(planted(chain, x, changes={"tanh": lambda y, _: y.T})) == [("tanh", "layout")]

    def test_an_input_read_in_the_wrong_memory_order(self):
        x = torch.randn(1, 3, 4, 5).to(memory_format=torch.channels_last)
        program = float_program(lambda _, x: x.cumsum(1), x)
        stored = {"inputs_0": lambda y, _: y.permute(0, 2, 3, 1).reshape(y.shape)}
        assert faults(planted(program, x, changes=stored)) == [("inputs_0", "layout")]

    def test_a_kernel_that_makes_nan_comes_before_a_larger_fault(self, x):
        program = float_program(lambda _, x: (x.exp(), x.sin().cos()), x)
        changes = {"exp": lambda y, _: y * 100, "sin": lambda y, _: y.where(y < 0.9, math.nan)}
        found = planted(program, x, changes=changes)
        assert [finding.site for finding in found.findings] == ["sin", "exp"]
        assert found.findings[0].share == 1 and found.attribution.method == "intervention"

    def test_overflow_names_the_operator_that_rounding_pushed_over(self, x):
        model = Composed(lambda self, x: 1 / self.layer(x), layer=nn.Linear(16, 16))
        found = planted(int8_program(model, x), x)
        assert (found.findings[0].cause, found.findings[0].ops) == ("overflow", ["aten.reciprocal"])
        assert not faults(found)

    @pytest.mark.parametrize(
        ("cause", "calibration", "sample"),
        [
            ("outliers", lambda x: x.index_fill(1, torch.tensor(0), 300), None),
            ("clipping", lambda x: x, lambda x: x * 5),
            ("underflow", lambda x: x.where(x > 1.4, x * 0.004), None),
            ("rounding", lambda x: x, None),
        ],
    )
    def test_why_a_rounding_loses(self, cause, calibration, sample):
        x = torch.randn(64, 16)
        layer = nn.Linear(16, 16)
        layer.weight.data[:, 0] = 0
        program = int8_program(layer, calibration(x))
        found = planted(program, (sample or calibration)(x))
        assert {f.site: f.cause for f in found.findings}["linear:input"] == cause

    def test_values_cut_off_in_a_channel_that_nothing_reads_are_not_the_cause(self):
        x, layer = torch.randn(64, 16), nn.Linear(16, 16)
        layer.weight.data[:, 0] = 0
        program = int8_program(layer, x.index_fill(1, torch.tensor(0), 300))
        found = planted(program, x.index_fill(1, torch.tensor(0), 400))
        assert {f.site: f.cause for f in found.findings}["linear:input"] == "outliers"

    def test_a_range_that_no_value_needs_is_not_put_down_to_outliers(self, x):
        found = planted(int8_program(nn.Linear(16, 16, bias=False), x * 1e-3), x * 1e-3)
        assert {finding.cause for finding in found.findings} <= {"rounding", "weight_rounding"}
        assert "smallest step" in found.findings[0].explanation


class TestShares:
    def test_a_sharp_bend_in_the_path_gets_more_points(self, x):
        program = float_program(lambda _, x: F.layer_norm(x.sin(), (16,)), x)
        found = planted(program, x, changes={"sin": lambda y, _: y * 0.004})
        assert found.attribution.method == "gradient" and found.attribution.points > 8
        assert found.findings[0].share == pytest.approx(1, abs=0.05)

    def test_independent_errors_share_by_their_energy(self, x):
        program = float_program(lambda _, x: torch.cat([x.sin(), x.cos()]), x)
        changes = {"sin": lambda y, _: y + 0.1, "cos": lambda y, _: y + 0.3}
        found = planted(program, x, changes=changes)
        assert {f.site: f.share for f in found.findings} == pytest.approx(
            {"cos": 0.9, "sin": 0.1}, abs=1e-4
        )

    def test_a_router_has_no_gradient_so_sites_are_undone_one_by_one(self, x):
        program = float_program(lambda _, x: x[x.sin().argmax(-1)], x)
        found = planted(program, x, changes={"sin": lambda y, _: -y})
        assert found.attribution.method == "intervention"
        assert [(f.site, f.share) for f in found.findings] == [("sin", pytest.approx(1))]

    def test_many_sites_without_a_gradient_are_searched_by_halves(self, x, monkeypatch):
        monkeypatch.setattr(shares, "MOST_INTERVENTIONS", 20)

        def flow(_, x):
            scores = x
            for _ in range(60):
                scores = scores.neg()
            return x[scores.argmax(-1)]

        changes = {f"neg_{i}": lambda y, _: y * 1.001 for i in range(1, 60)}
        changes["neg_41"] = lambda y, _: -y
        first = planted(float_program(flow, x), x, changes=changes).findings[0]
        assert (first.site, first.share) == ("neg_41", pytest.approx(1))

    def test_tensors_joined_into_one_range_are_owned_by_the_join(self, x):
        def forward(self, x):
            return self.last(torch.cat([self.small(x), self.large(x)], 1))

        layers = {"small": nn.Linear(16, 8), "large": nn.Linear(16, 8), "last": nn.Linear(16, 4)}
        layers["large"].weight.data *= 200
        layers["last"].weight.data[:, 8:] = 0
        first = planted(int8_program(Composed(forward, **layers), x), x).findings[0]
        assert (first.ops, first.cause, first.verified) == (["aten.cat"], "outliers", True)
