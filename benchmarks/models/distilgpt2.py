"""Pretrained distilgpt2's logits for one sentence."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"
TEXT = "The engineers looked for the layer that lost their accuracy, and found it in the"


class Logits(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gpt = AutoModelForCausalLM.from_pretrained(NAME, attn_implementation="eager")

    def forward(self, ids):
        return self.gpt(input_ids=ids, use_cache=False).logits


def build():
    ids = AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids
    return Logits().eval(), (ids,)
