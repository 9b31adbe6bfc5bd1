"""Pretrained Whisper-tiny's encoder, on 30 seconds of a rising tone with noise."""

import torch
import transformers

NAME = "openai/whisper-tiny"


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(NAME).encoder

    def forward(self, features):
        return self.encoder(features).last_hidden_state


def build():
    torch.manual_seed(0)
    seconds = torch.arange(30 * 16000) / 16000
    sound = 0.3 * torch.sin(600 * seconds + 100 * seconds**2) + 0.02 * torch.randn(len(seconds))
    extractor = transformers.AutoFeatureExtractor.from_pretrained(NAME)
    features = extractor(sound.numpy(), sampling_rate=16000, return_tensors="pt").input_features
    return Encoder().eval(), (features,)
