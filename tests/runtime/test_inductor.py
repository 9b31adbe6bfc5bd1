"""The target inductor. Its faults here are real: it floors a rounded quotient."""

import torch
from support import Composed, line_of
from torch import nn

import numgap


class Bins(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("width", torch.full((8,), 0.1))

    def forward(self, x):
        return (x.round() * 0.5) // self.width


class Broken(nn.Module):
    """It does not export: it branches on a value, and takes a number out of a tensor."""

    def __init__(self):
        super().__init__()
        self.first, self.bins, self.last = nn.Linear(8, 8), Bins(), nn.Linear(8, 4)

    def forward(self, x):
        hidden = self.first(x)
        if x.sum() > 0:
            hidden = self.bins(hidden * 3)
        scale = hidden.abs().mean().item()
        return self.last(hidden / scale).tanh()


def test_a_fault_behind_graph_breaks_and_on_one_branch_is_the_only_finding():
    samples = [torch.randn(16, 8) - 1, torch.randn(16, 8) + 1]
    result = numgap.compare(Broken(), samples[0], samples=samples, target="inductor")
    [fault] = [finding for finding in result.findings if finding.fault]
    assert fault is result.findings[0] and (fault.module, fault.verified) == ("bins", True)
    assert fault.lines[0].line == line_of(Bins.forward, "//")
    assert {"first", "last"} <= {site.module for site in result.sites}
    assert result.faithful and any("Graph breaks" in note for note in result.notes)
    assert "[0]: match" in result.notes[-1]


class Writing(nn.Module):
    def __init__(self):
        super().__init__()
        self.bins = Bins()
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x, log):
        self.total += x.sum(0)
        log[:, :8] = self.bins(x)
        return x * self.total


def test_a_fault_that_reaches_only_a_mutated_input_is_found():
    samples = [(3 * torch.randn(rows, 8), torch.zeros(rows, 10)) for rows in (4, 6)]
    result = numgap.compare(
        torch.compile(Writing()), samples[0], samples=samples, target="inductor"
    )
    assert result.snr_db > 100 and result.verdict == "fault"
    assert [finding.module for finding in result.findings] == ["bins"]
    assert not samples[0][1].any()
    assert {site.kind for site in result.sites} == {"kernel", "state"}


def test_a_rounding_that_inductor_skips_in_a_narrow_model_is_no_fault():
    model = Composed(
        lambda model, x: (x + model.layer(x)).float().softmax(-1), layer=nn.Linear(8, 8)
    )
    result = numgap.compare(model.bfloat16(), torch.randn(16, 8).bfloat16(), target="inductor")
    assert result.verdict == "precision" and result.passes(min_snr=35)


def test_a_run_that_compiles_nothing_says_so():
    class Eager(nn.Module):
        @torch.compiler.disable
        def forward(self, x):
            return x.tanh()

    result = numgap.compare(Eager(), torch.randn(4), target="inductor")
    assert result.verdict == "match" and "compiled nothing" in result.notes[0]
