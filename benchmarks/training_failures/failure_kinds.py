"""Ways in which training fails. Each is healthy until `run.is_bad`, and marks its guilty line.

The expected answers follow from how each failure is built.
"""

import inspect
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

WIDTH, CLASSES, BAD_STEP = 256, 10, 14
INSIDE = "blocks.2.middle"


class Middle(nn.Module):
    def __init__(self, function=F.gelu):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH)
        self.middle, self.down = Middle(), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.middle(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.call = lambda block, x: block(x)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = self.call(block, x)
        return self.head(x)


@dataclass
class Run:
    """A small training run, whose parts a failure replaces."""

    batch_size: int
    model: nn.Module = field(default_factory=Net)
    optimizer: Any = None
    scaler: Any = None
    step: int = 0
    data: Any = field(default=lambda x: x)
    loss: Any = F.cross_entropy
    before_update: Any = field(default=lambda: None)

    @property
    def is_bad(self):
        return self.step == BAD_STEP

    def inside(self, function):
        self.model.get_submodule(INSIDE).function = function

    def take_step(self):
        self.optimizer = self.optimizer or torch.optim.AdamW(self.model.parameters(), 1e-4)
        scaler = self.scaler or torch.amp.GradScaler("cpu", enabled=False)
        x = torch.randn(self.batch_size, WIDTH)
        labels = x[:, :CLASSES].argmax(-1)
        self.optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=self.scaler is not None):
            output = self.model(self.data(x).to(self.model.stem.weight.dtype))
            loss = self.loss(output, labels)
        scaler.scale(loss).backward()
        self.before_update()
        scaler.step(self.optimizer)
        scaler.update()
        self.step += 1


@dataclass(frozen=True)
class Failure:
    plant: Any
    layer: str | None
    """None if the failure belongs to no one layer."""
    kind: str = "nonfinite"
    steps: range = range(BAD_STEP, BAD_STEP + 1)

    @property
    def line(self):
        lines, first = inspect.getsourcelines(self.plant)
        return next(
            (first + n for n, line in enumerate(lines) if line.endswith("# guilty\n")), None
        )


FAILURES = {}


def failure(*args, **kwargs):
    return lambda plant: FAILURES.setdefault(plant.__name__, Failure(plant, *args, **kwargs))


@failure(INSIDE)
def root_of_zero(run):
    def magnitude(x):
        squares = (x * (not run.is_bad)).square() + (not run.is_bad)
        roots = squares.sqrt()  # guilty
        return F.gelu(x) + roots

    run.inside(magnitude)


@failure(INSIDE)
def where_hides_exp(run):
    def positive(x):
        scaled = x * (200 if run.is_bad else 1)
        grown = scaled.exp()  # guilty
        return torch.where(scaled <= 0, grown, 1 + x)

    run.inside(positive)


@failure(INSIDE)
def arccos_of_one(run):
    def angle(x):
        cosine = x / x.abs().amax().detach() * (1 if run.is_bad else 0.9)
        return cosine.acos()  # guilty

    run.inside(angle)


@failure(INSIDE)
def root_of_zero_in_a_checkpoint(run):
    def magnitude(x):
        squares = F.relu(x) * x + (not run.is_bad)
        return squares.pow(0.5)  # guilty

    run.inside(magnitude)
    run.model.call = lambda block, x: checkpoint(block, x, use_reentrant=True)


@failure(INSIDE)
def root_of_zero_under_a_scaler(run):
    def magnitude(x):
        squares = F.relu(x) * x + (not run.is_bad)
        return squares.sqrt()  # guilty

    run.inside(magnitude)
    run.scaler = torch.amp.GradScaler("cpu")


@failure("blocks.1.up")
def fused_kernel_spoils_one_weight_gradient(run):
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x @ weight.T

        @staticmethod
        def backward(ctx, gradient):
            x, weight = ctx.saved_tensors
            wgrad = gradient.T @ x
            wgrad[7, 9] += math.nan if run.is_bad else 0
            return gradient @ weight, wgrad

    class FusedLinear(nn.Linear):
        def forward(self, x):
            return Fused.apply(x, self.weight)  # guilty

    run.model.blocks[1].up = FusedLinear(WIDTH, 2 * WIDTH, bias=False)
    run.before_update = lambda: nn.utils.clip_grad_norm_(run.model.parameters(), 1.0)


@failure("blocks.3.down")
def code_spoils_one_gradient_before_the_update(run):
    def add_noise():
        run.model.blocks[3].down.weight.grad[5, 6] /= not run.is_bad

    run.before_update = add_noise


@failure(INSIDE)
def exp_overflows(run):
    def softplus(x):
        grown = (x * (200 if run.is_bad else 1)).exp()  # guilty
        return grown.log1p()

    run.inside(softplus)


@failure(INSIDE)
def zero_over_zero(run):
    def normalized(x):
        x = x * (not run.is_bad)
        return x / x.norm(dim=-1, keepdim=True)  # guilty

    run.inside(normalized)


@failure(INSIDE)
def softmax_of_a_masked_row(run):
    def attend(x):
        is_padding = (torch.arange(len(x)) == 0)[:, None] & run.is_bad
        scores = x.masked_fill(is_padding, -math.inf)
        return scores.softmax(-1)  # guilty

    run.inside(attend)


@failure("")
def nan_in_the_data(run):
    run.data = lambda x: x.index_fill(0, torch.tensor(3), math.nan) if run.is_bad else x


@failure(None)
def targets_masked_after_the_square(run):
    def loss(output, labels):
        target = F.one_hot(labels, CLASSES).float()
        target[0, 0] = math.nan if run.is_bad else 0
        errors = (output - target) ** 2  # guilty
        return torch.where(target.isnan(), 0, errors).mean()

    run.loss = loss


@failure(None)
def negative_base_in_the_loss(run):
    def loss(output, labels):
        similarity = output.tanh().mean() + (-2 if run.is_bad else 2)
        penalty = similarity**0.4  # guilty
        return F.cross_entropy(output, labels) * penalty

    run.loss = loss


@failure(None)
def log_of_a_negative_number(run):
    def loss(output, labels):
        variance = output.var() * (-1 if run.is_bad else 1)
        penalty = variance.log()  # guilty
        return F.cross_entropy(output, labels) + 0.01 * penalty

    run.loss = loss


@failure(None)
def every_label_ignored(run):
    def loss(output, labels):
        labels = torch.full_like(labels, -100) if run.is_bad else labels
        return F.cross_entropy(output, labels)  # guilty

    run.loss = loss


@failure(None)
def mean_over_an_empty_mask(run):
    def loss(output, labels):
        mask = torch.full(labels.shape, float(not run.is_bad))
        total = (F.cross_entropy(output, labels, reduction="none") * mask).sum()
        return total / mask.sum()  # guilty

    run.loss = loss


@failure(None)
def nan_target_under_a_scaler(run):
    def loss(output, labels):
        target = F.one_hot(labels, CLASSES) * (math.nan if run.is_bad else 1.0)
        return F.mse_loss(output, target)  # guilty

    run.loss, run.scaler = loss, torch.amp.GradScaler("cpu")


@failure(None)
def gradient_penalty_at_zero(run):
    def loss(output, labels):
        weight = run.model.head.weight
        [slope] = torch.autograd.grad(output.square().mean(), weight, create_graph=True)
        squares = (slope * (not run.is_bad)).square().sum()
        return F.cross_entropy(output, labels) + 0.01 * squares.sqrt()  # guilty

    run.loss = loss


@failure("stem", steps=range(1))
def adam_in_float16(run):
    run.model.half()


@failure("stem")
def adams_state_overflows(run):
    def boost():
        run.model.stem.weight.grad *= 1e26 if run.is_bad else 1

    run.before_update = boost


@failure("stem")
def schedule_gives_nan(run):
    def schedule():
        run.optimizer.param_groups[0]["lr"] = math.nan if run.is_bad else 1e-4

    run.before_update = schedule


@failure("stem", "spike")
def batch_not_normalized(run):
    run.data = lambda x: x * (255 if run.is_bad else 1)


@failure("blocks.2.up", "spike")
def layer_spikes_behind_a_norm(run):
    run.inside(lambda x: F.layer_norm(x, x.shape[-1:]))
    weight = run.model.blocks[2].up.weight
    run.data = lambda x: (weight.data.mul_(100 if run.is_bad else 1), x)[1]


@failure("blocks.1.down", "spike", range(BAD_STEP, BAD_STEP + 20))
def activations_grow_smoothly(run):
    weight = run.model.blocks[1].down.weight
    run.data = lambda x: (weight.data.mul_(2 if run.step >= BAD_STEP else 1), x)[1]
    run.loss = lambda output, labels: F.cross_entropy(F.layer_norm(output, [CLASSES]), labels)


@failure(None, "lost_updates", range(10))
def updates_lost_in_bfloat16(run):
    run.optimizer = torch.optim.AdamW(run.model.bfloat16().parameters(), 1e-5)
