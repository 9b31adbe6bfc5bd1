"""`nn.LSTM` and `nn.GRU`, against a port that steps through time with cells of its own."""

import torch
from slips import Holder, vary_norms
from torch import nn


class Tagger(nn.Module):
    def __init__(self, width, kinds):
        super().__init__()
        self.embed = nn.Embedding(50, width)
        self.rnns = nn.ModuleList(kind(width, width, batch_first=True) for kind in kinds)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in kinds)
        self.tags = nn.Linear(width, 9)

    def forward(self, tokens):
        x = self.embed(tokens)
        for rnn, norm in zip(self.rnns, self.norms, strict=True):
            x = norm(x + rnn(x)[0])
        return self.tags(x).log_softmax(-1)


def reference(draw):
    kinds = [draw.choice([nn.LSTM, nn.GRU]) for _ in range(draw.randint(2, 3))]
    model = Tagger(draw.choice([12, 16, 24]), kinds)
    return vary_norms(model), (torch.randint(50, (draw.randint(2, 3), draw.randint(5, 9))),)


class Cell(Holder):
    def __init__(self, model, number, slips):
        self.at = at = f"rnns.{number}"
        names = {"wx": "weight_ih", "wh": "weight_hh", "bx": "bias_ih", "bh": "bias_hh"}
        super().__init__(**{k: slips.weight(model, f"{at}.{name}_l0") for k, name in names.items()})
        self.is_lstm, self.slips = isinstance(model.rnns[number], nn.LSTM), slips

    def forward(self, x, h, c):
        slips, at = self.slips, self.at
        fed, kept = torch.addmm(self.bx, x, self.wx.T), h @ self.wh.T
        if self.is_lstm:
            i, f, g, o = (fed + kept + self.bh).chunk(4, 1)
            if slips.code("gate order", at):
                f, g = g, f
            f = f + 1 if slips.code("forget bias", at) else f
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            return o.sigmoid() * (c if slips.code("no tanh of the cell", at) else c.tanh()), c
        (xr, xz, xn), (hr, hz, hn) = fed.chunk(3, 1), (kept + self.bh).chunk(3, 1)
        r, z = (xr + hr).sigmoid(), (xz + hz).sigmoid()
        if slips.code("reset and update swapped", at):
            r, z = z, r
        z = 1 - z if slips.code("update inverted", at) else z
        return torch.lerp((xn + r * hn).tanh(), h, z), c


class Port(Holder):
    def __init__(self, model, slips):
        count = len(model.rnns)
        norms = (
            torch.stack([slips.weight(model, f"norms.{n}.{name}") for n in range(count)])
            for name in ("weight", "bias")
        )
        super().__init__(
            table=slips.weight(model, "embed.weight"),
            **dict(zip(("gains", "shifts"), norms, strict=True)),
            w=slips.weight(model, "tags.weight"),
            b=slips.weight(model, "tags.bias"),
        )
        self.cells = nn.ModuleList(Cell(model, n, slips) for n in range(count))
        self.slips = slips

    def forward(self, tokens):
        slips, x = self.slips, self.table[tokens.T]
        for n, cell in enumerate(self.cells):
            h = c = x.new_full(x.shape[1:], 0.5 * slips.code("first state", cell.at))
            is_reversed, steps = slips.code("time reversed", cell.at), []
            for step in x.flip(0) if is_reversed else x:
                h, c = cell(step, h, c)
                steps.append(h)
            y = torch.stack(steps[::-1] if is_reversed else steps)
            y = y if slips.code("no residual", "") else x + y
            epsilon = 1e-3 if slips.code("epsilon", f"norms.{n}") else 1e-5
            x = nn.functional.layer_norm(y, y.shape[-1:], self.gains[n], self.shifts[n], epsilon)
        logits = (x @ self.w.T + self.b).transpose(0, 1)
        return logits - logits.logsumexp(1 if slips.code("softmax axis", "") else 2, keepdim=True)
