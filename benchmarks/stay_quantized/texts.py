"""Texts on unrelated topics, cut into samples of one length."""

from pathlib import Path
from pydoc_data.topics import topics

import sklearn.datasets
import torch

_DESCRIPTIONS = Path(sklearn.datasets.__file__).parent / "descr"


def chunks(tokenizer, count, length):
    """From our film reviews, Python's manual and scikit-learn's notes on its data, in turn."""
    sources = [
        (Path(__file__).parent.parent / "models" / "reviews.txt").read_text(),
        topics["execmodel"] + topics["exceptions"],
        "".join(
            (_DESCRIPTIONS / name).read_text() for name in ("lfw.rst", "species_distributions.rst")
        ),
        (_DESCRIPTIONS / "twenty_newsgroups.rst").read_text(),
    ]
    how = {"add_special_tokens": False, "verbose": False}
    tokens = [tokenizer(" ".join(text.split()), **how).input_ids for text in sources]
    room = length - tokenizer.num_special_tokens_to_add()
    cut = ([own[at : at + room] for at in range(0, len(own) - room, room)] for own in tokens)
    numbered = sorted(
        (at, kind, part) for kind, own in enumerate(cut) for at, part in enumerate(own)
    )
    first, last = (
        ([tokenizer.cls_token_id], [tokenizer.sep_token_id]) if room < length else ([], [])
    )
    return [(torch.tensor([first + part + last]),) for *_, part in numbered[:count]]


@torch.no_grad()
def sampled(model, count, length):
    """Texts of the model's own, each from a random first token."""
    torch.manual_seed(0)
    first = torch.randint(1000, 10000, (count, 1))
    how = {"do_sample": True, "top_k": 0, "min_length": length, "max_length": length}
    texts = model.generate(first, attention_mask=torch.ones_like(first), use_cache=True, **how)
    return [(row[None],) for row in texts]
