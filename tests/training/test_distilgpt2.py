"""Fine-tuning a pretrained language model."""

import linecache

import pytest
import torch
from support import run_numgap
from watching import EIGHT, logging, reference, table, watch

import numgap

pytestmark = pytest.mark.pretrained

TEXT = "The committee met on Tuesday to discuss the harbour, and agreed to meet again in spring."


@pytest.fixture
def model():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()


@pytest.fixture(scope="module")
def tokens():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    return tokenizer(TEXT, return_tensors="pt").input_ids[:, :8]


def test_a_planted_overflow_is_named_by_layer_step_and_line(model, tokens, tmp_path):
    # Most processors emulate float16, so only the last blocks are trained.
    model.requires_grad_(False).transformer.h[3:].requires_grad_(True)
    optimizer = torch.optim.AdamW(model.transformer.h[3:].parameters(), 1e-5)
    scaler = torch.amp.GradScaler("cpu", init_scale=2**18, backoff_factor=1 / 16)
    with numgap.watch(model, log_dir=tmp_path) as watcher:
        for step in range(5):
            if step == 4:
                model.transformer.h[3].mlp.c_fc.weight.data[:, 7] *= 3e4
            with torch.autocast("cpu", torch.float16):
                loss = model(tokens, labels=tokens).loss
            scaler.scale(loss).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            watcher.step()
    report = watcher.first_nan
    assert 0 < len(watcher.overflow_steps) < 4
    assert (report.step, report.layer) == (4, "transformer.h.3.mlp.c_fc")
    assert (report.tensor, report.direction) == ("output", "forward")
    assert "self.c_fc(" in linecache.getline(report.source.file, report.source.line)
    done = run_numgap("log", tmp_path)
    assert done.returncode == 1
    assert "transformer.h.3.mlp.c_fc" in done.stdout


def test_conv1d_layers_are_seen_and_nothing_changes(model, tokens):
    def gradients():
        torch.manual_seed(0)
        model.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        return [loss, *(parameter.grad for parameter in model.parameters())]

    plain = gradients()
    with watch(model, logging()) as watcher:
        assert all(map(torch.equal, gradients(), plain))
        logged = table(watcher.step())
    assert len(logged) == (6 * 4 + 1) * 6 * 8
    layer = model.transformer.h[2].attn.c_attn
    for tensor, value in [("weight", layer.weight), ("wgrad", layer.weight.grad)]:
        found = {stat: logged["transformer.h.2.attn.c_attn", tensor, stat] for stat in EIGHT}
        assert found == pytest.approx(reference(value), rel=1e-5)
