"""Three pretrained models with static int8 quantization, and 32 samples for each."""

from pathlib import Path

import timm
import torch
import torch.nn.functional as F
import transformers
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from sklearn.datasets import load_sample_images

# Written for this benchmark.
REVIEWS = (Path(__file__).parent / "models" / "reviews.txt").read_text().splitlines()
TOKENS = 14


class Text(torch.nn.Module):
    def __init__(self, kind, name, output):
        super().__init__()
        self.bert, self.output = kind.from_pretrained(name, attn_implementation="eager"), output

    def forward(self, ids):
        return self.bert(input_ids=ids)[self.output]


def text(kind, name, output):
    tokenize = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenize(REVIEWS, truncation=True, max_length=TOKENS, return_tensors="pt").input_ids
    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
    quantizer = xnnpack.XNNPACKQuantizer().set_operator_type(torch.ops.aten.linear.default, config)
    return Text(kind, name, output).eval(), [(row[None],) for row in ids], {"quantizer": quantizer}


def minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    return text(transformers.AutoModel, name, "last_hidden_state")


def sst2():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    return text(transformers.AutoModelForSequenceClassification, name, "logits")


def resnet18():
    """On random crops of the two photographs that come with scikit-learn."""
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[k]).view(3, 1, 1) for k in ("mean", "std"))
    photos = [torch.tensor(image).permute(2, 0, 1) / 255 for image in load_sample_images().images]
    random = torch.Generator().manual_seed(0)

    def draw(low, high):
        return int(torch.randint(low, high + 1, (), generator=random))

    samples = []
    for _ in REVIEWS:
        photo, side = photos[draw(0, 1)], draw(160, 400)
        top, left = (draw(0, size - side) for size in photo.shape[1:])
        crop = (photo[:, top : top + side, left : left + side] - mean) / std
        samples.append((F.interpolate(crop[None], 224, mode="bilinear").contiguous(),))
    return model, samples, {"quantize": "int8"}


WORKLOADS = {"minilm": minilm, "resnet18": resnet18, "sst2": sst2}
