"""BERT of transformers, against a port in the style of JAX: time first, einsum, weights by head."""

import torch
import torch.nn.functional as F
from slips import Holder, vary_norms
from transformers import BertConfig, BertModel


def reference(draw):
    heads, head = draw.choice([2, 3, 4]), draw.choice([8, 16])
    config = BertConfig(
        vocab_size=80,
        hidden_size=heads * head,
        num_attention_heads=heads,
        intermediate_size=draw.choice([40, 96]),
        num_hidden_layers=draw.randint(2, 3),
        max_position_embeddings=32,
        layer_norm_eps=1e-5,
        initializer_range=0.15,
        attn_implementation=draw.choice(["eager", "sdpa"]),
    )
    length = draw.randint(7, 14)
    mask = torch.ones(3, length, dtype=torch.long)
    mask[1, length - 3 :] = 0
    model = vary_norms(BertModel(config, add_pooling_layer=False))
    return model, {"input_ids": torch.randint(1, 80, (3, length)), "attention_mask": mask}


def norm(x, gain, shift, slips, module):
    centred = x if slips.code("RMS norm", module) else x - x.mean(-1, keepdim=True)
    variance = centred.var(-1, keepdim=True, correction=int(slips.code("n - 1", module)))
    variance = (x * x).mean(-1, keepdim=True) if centred is x else variance
    epsilon = 1e-3 if slips.code("epsilon", module) else 1e-5
    return centred / (variance + epsilon).sqrt() * gain + shift


class Layer(Holder):
    def __init__(self, model, number, slips):
        self.at = at = f"encoder.layer.{number}"
        heads = model.config.num_attention_heads

        def get(path):
            return slips.weight(model, f"{at}.{path}")

        names = [f"attention.self.{name}" for name in ("query", "key", "value")]
        super().__init__(
            qkv=torch.stack([get(f"{name}.weight").T for name in names]).unflatten(2, (heads, -1)),
            qkv_b=torch.stack([get(f"{name}.bias") for name in names]).unflatten(1, (heads, -1)),
            out=get("attention.output.dense.weight").T.unflatten(0, (heads, -1)),
            out_b=get("attention.output.dense.bias"),
            g1=get("attention.output.LayerNorm.weight"),
            s1=get("attention.output.LayerNorm.bias"),
            up=get("intermediate.dense.weight").T,
            up_b=get("intermediate.dense.bias"),
            down=get("output.dense.weight").T,
            down_b=get("output.dense.bias"),
            g2=get("output.LayerNorm.weight"),
            s2=get("output.LayerNorm.bias"),
        )
        self.slips = slips

    def forward(self, x, keep):
        slips, at = self.slips, self.at
        attention = f"{at}.attention.self"
        q, k, v = torch.einsum("tbd,cdhe->ctbhe", x, self.qkv) + self.qkv_b[:, None, None]
        if slips.code("keys and values swapped", attention):
            k, v = v, k
        width = x.shape[-1] if slips.code("scale by the width", attention) else q.shape[-1]
        q = q if slips.code("no scale", attention) else q * width**-0.5
        scores = torch.einsum("tbhe,sbhe->bhts", q, k)
        if not slips.code("no padding mask", attention):
            scores = scores.masked_fill(~keep[:, None, None], -1e9)
        weights = scores.softmax(-2 if slips.code("softmax axis", attention) else -1)
        mixed = torch.einsum("bhts,sbhe->tbhe", weights, v)
        y = torch.einsum("tbhe,hed->tbd", mixed, self.out) + self.out_b
        y = y if slips.code("no residual", f"{at}.attention.output") else x + y
        x = norm(y, self.g1, self.s1, slips, f"{at}.attention.output.LayerNorm")
        hidden, activation = x @ self.up + self.up_b, f"{at}.intermediate"
        form = "tanh" if slips.code("tanh gelu", activation) else "none"
        hidden = (
            hidden.relu() if slips.code("relu", activation) else F.gelu(hidden, approximate=form)
        )
        y = x + hidden @ self.down + self.down_b
        return norm(y, self.g2, self.s2, slips, f"{at}.output.LayerNorm")


class Port(Holder):
    def __init__(self, model, slips):
        def get(path):
            return slips.weight(model, f"embeddings.{path}")

        kinds = model.embeddings.token_type_embeddings.weight.detach()
        places = slips.weight(model, "embeddings.position_embeddings.weight", "embeddings")
        super().__init__(
            words=get("word_embeddings.weight"),
            places=places + kinds[0],
            gain=get("LayerNorm.weight"),
            shift=get("LayerNorm.bias"),
        )
        count = model.config.num_hidden_layers
        self.layers = torch.nn.ModuleList(Layer(model, n, slips) for n in range(count))
        self.slips = slips

    def forward(self, ids, mask):
        first = int(self.slips.code("positions from 1", "embeddings"))
        x = self.words[ids.T]
        if self.slips.code("scaled embeddings", "embeddings"):
            x = x * x.shape[-1] ** 0.5
        x = x + self.places[first : first + len(x), None]
        x = norm(x, self.gain, self.shift, self.slips, "embeddings.LayerNorm")
        for layer in self.layers:
            x = layer(x, mask.bool())
        return x.transpose(0, 1)
