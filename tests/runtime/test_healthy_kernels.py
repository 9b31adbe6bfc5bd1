"""Correct kernels whose errors are unusual, beside faults that their allowance must not hide."""

import pytest
import torch
import torch.nn.functional as F
from support import Composed, line_of
from torch import nn

import numgap


def far_below(*shape):
    return torch.empty(shape).uniform_(-24, -12)


def faulty_lines(result):
    return [finding.lines[0].line for finding in result.findings if finding.fault]


def test_gates_that_a_fast_sigmoid_closes_are_no_fault_and_the_wrong_side_of_a_cut_is():
    def forward(m, pair, sequence, x, imaginary, real):
        angle = imaginary.atan2(real)
        return F.glu(pair, 0), m.lstm(sequence)[0], F.silu(x), angle

    model = Composed(forward, lstm=nn.LSTM(16, 4))
    pair = torch.cat([torch.randn(8, 8) * 100, far_below(8, 8)])
    imaginary = torch.randn(64).index_fill(0, torch.tensor([0]), 0)
    inputs = (pair, torch.randn(2, 8, 16) * 60, torch.full((8,), -16.0), imaginary, -torch.ones(64))
    result = numgap.compare(model, inputs, target="onnxruntime")
    assert faulty_lines(result) == [line_of(forward, "atan2")]


def test_a_softplus_that_cancels_far_below_zero_is_no_fault():
    pytest.importorskip("openvino")
    model = Composed(lambda m, x, y: (F.softplus(x), F.mish(y)))
    result = numgap.compare(model, (far_below(8, 37), far_below(8, 37)), target="openvino")
    assert (faulty_lines(result), len(result.sites)) == ([], 2)


def test_a_long_log_softmax_may_add_in_turn():
    logits = torch.full((1, 50_000), -1.9).index_fill(1, torch.tensor([0]), 0)
    result = numgap.compare(nn.LogSoftmax(-1), logits, target="portable")
    assert (faulty_lines(result), len(result.sites)) == ([], 1)


def test_an_atanh_that_is_a_logarithm_near_one_is_no_fault():
    result = numgap.compare(
        Composed(lambda m, x: x.atanh()), torch.randn(64) / 1000, target="inductor"
    )
    assert (faulty_lines(result), len(result.sites)) == ([], 1)


def test_a_factor_that_is_one_in_float16_may_be_dropped():
    model = Composed(lambda m, x: x.abs() * 1.00005)
    result = numgap.compare(model, torch.randn(8, 37), target="coreml")
    assert result.verdict == "precision"
