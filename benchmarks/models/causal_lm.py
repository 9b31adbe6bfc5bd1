"""The causal language model that LM names, on one short prompt and with no cache."""

import os

import torch
import transformers


class Logits(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def forward(self, tokens):
        return self.model(tokens, use_cache=False).logits


def build():
    return Logits(os.environ["LM"]).eval(), (torch.arange(100, 116)[None],)
