"""Pretrained T5-small's encoder on one sentence."""

import torch
from transformers import AutoTokenizer, T5EncoderModel

NAME = "google-t5/t5-small"
TEXT = "translate English to German: The engineers found the layer that lost their accuracy."


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.t5 = T5EncoderModel.from_pretrained(NAME)

    def forward(self, ids):
        return self.t5(input_ids=ids).last_hidden_state


def build():
    ids = AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids
    return Encoder().eval(), (ids,)
