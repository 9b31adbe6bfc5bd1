"""A mixture of experts that gathers each one's tokens, against a port that runs all of them."""

import torch
import torch.nn.functional as F
from slips import Holder, vary_norms
from torch import nn


class Expert(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate, self.up = (nn.Linear(width, 2 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Mixture(nn.Module):
    def __init__(self, width, count):
        super().__init__()
        self.router = nn.Linear(width, count, bias=False)
        self.experts = nn.ModuleList(Expert(width) for _ in range(count))

    def forward(self, x):
        flat = x.flatten(0, 1)
        weights, chosen = self.router(flat).softmax(-1).topk(2)
        weights, result = weights / weights.sum(-1, keepdim=True), torch.zeros_like(flat)
        for number, expert in enumerate(self.experts):
            rows, ranks = torch.where(chosen == number)
            result.index_add_(0, rows, expert(flat[rows]) * weights[rows, ranks, None])
        return result.view_as(x)


class Layer(nn.Module):
    def __init__(self, width, heads, count):
        super().__init__()
        self.before, self.after = nn.RMSNorm(width, 1e-6), nn.RMSNorm(width, 1e-6)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.moe, self.heads = Mixture(width, count), heads

    def forward(self, x):
        q, k, v = self.qkv(self.before(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.proj(mixed.transpose(1, 2).flatten(2))
        return x + self.moe(self.after(x))


class Decoder(nn.Module):
    def __init__(self, heads, count, depth):
        super().__init__()
        self.layers = nn.Sequential(*(Layer(8 * heads, heads, count) for _ in range(depth)))
        self.head = nn.Linear(8 * heads, 20)

    def forward(self, x):
        return self.head(self.layers(x))


def reference(draw):
    heads, count = draw.choice([2, 4]), draw.choice([4, 6])
    model = Decoder(heads, count, draw.randint(2, 3))
    for weight in (weight for weight in model.parameters() if weight.dim() > 1):
        nn.init.normal_(weight, std=weight.shape[1] ** -0.5)
    return vary_norms(model), (torch.randn(2, draw.randint(10, 16), 8 * heads),)


class Stage(Holder):
    def __init__(self, model, number, slips):
        self.at = at = f"layers.{number}"

        def get(path, *modules):
            return slips.weight(model, f"{at}.{path}", *modules)

        def stacked(name):
            count = len(model.layers[number].moe.experts)
            return torch.stack([get(f"moe.experts.{n}.{name}.weight") for n in range(count)])

        (wq, wk, wv), (bq, bk, bv) = get("qkv.weight").chunk(3), get("qkv.bias").chunk(3)
        super().__init__(
            wq=wq,
            wk=wk,
            wv=wv,
            bq=bq,
            bk=bk,
            bv=bv,
            wo=get("proj.weight"),
            bo=get("proj.bias"),
            n1=get("before.weight") - 1,
            n2=get("after.weight") - 1,
            route=get("moe.router.weight"),
            w1=stacked("gate"),
            w3=stacked("up"),
            w2=stacked("down"),
        )
        self.heads, self.slips = model.layers[number].heads, slips

    def norm(self, x, gain, module):
        scaled = x * x.float().square().mean(-1, keepdim=True).add(1e-6).rsqrt().to(x.dtype)
        return scaled * (gain if self.slips.code("gain without its 1", module) else 1 + gain)

    def attend(self, x):
        slips, at, (batch, length, _) = self.slips, self.at, x.shape
        pairs = (self.wq, self.bq), (self.wk, self.bk), (self.wv, self.bv)
        q, k, v = (F.linear(x, *pair).unflatten(-1, (self.heads, -1)) for pair in pairs)
        q, k, v = (t.transpose(1, 2).flatten(0, 1) for t in (q, k, v))
        scores = q.bmm(k.mT) / (q.shape[-1] ** (1 if slips.code("no root", at) else 0.5))
        later = torch.ones(length, length).triu(1 + slips.code("mask off by one", at)).bool()
        scores = scores if slips.code("no mask", at) else scores.masked_fill(later, -torch.inf)
        mixed = scores.softmax(-1).bmm(v).unflatten(0, (batch, -1))
        mixed = mixed if slips.code("heads not moved back", at) else mixed.transpose(1, 2)
        return F.linear(mixed.reshape(x.shape), self.wo, self.bo)

    def forward(self, x):
        slips, moe = self.slips, f"{self.at}.moe"
        x = x + self.attend(self.norm(x, self.n1, f"{self.at}.before"))
        y = self.norm(x, self.n2, f"{self.at}.after")
        logits = y @ self.route.T
        best = logits.topk(1 if slips.code("one expert", moe) else 2).indices
        picked = torch.zeros_like(logits).scatter(-1, best, 1)
        scores = logits.sigmoid() if slips.code("sigmoid router", moe) else logits.softmax(-1)
        gates = scores * picked
        gates = (
            gates if slips.code("not renormalized", moe) else gates / gates.sum(-1, keepdim=True)
        )
        a, b = (torch.einsum("btd,efd->btef", y, w) for w in (self.w1, self.w3))
        if slips.code("gate and up swapped", moe):
            a, b = b, a
        hidden = (F.gelu(a) if slips.code("gelu", moe) else F.silu(a)) * b
        return x + (torch.einsum("btef,edf->bted", hidden, self.w2) * gates[..., None]).sum(2)


class Port(Holder):
    def __init__(self, model, slips):
        super().__init__(w=slips.weight(model, "head.weight"), b=slips.weight(model, "head.bias"))
        self.stages = nn.Sequential(*(Stage(model, n, slips) for n in range(len(model.layers))))

    def forward(self, x):
        return F.linear(self.stages(x), self.w, self.b)
