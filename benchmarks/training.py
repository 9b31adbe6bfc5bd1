"""What watching adds to a training step, beside nvdlfw-inspect's logger and separate torch calls.

On the CPU the model is distilgpt2. On a GPU it is a GPT-2 of a billion random parameters in
bfloat16. Every round times one step of each variant, in a shuffled order.

Whole steps vary by more than the figure that is sought. So the time inside the hooks and inside
`step()` is measured too, and set against the rest of the same step. On a GPU that is only the time
to launch, and the whole step is the figure to read.
"""

import argparse
import contextlib
import functools
import random
import statistics
import tempfile
import time

import nvdlfw_inspect.api as peer
import torch
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel
from transformers.pytorch_utils import Conv1D

import numgap
from numgap.training.loop import hooks
from numgap.training.loop.monitor import LoopMonitor
from numgap.training.nan.backward import BackwardPass
from numgap.training.taps import autograd_graph
from numgap.training.taps.module_tap import ModuleTap

TENSORS = ["activation", "weight", "gradient"]
EIGHT = ["min", "max", "mean", "std", "l1_norm", "l2_norm", "cur_amax", "dynamic_range"]


class Clock:
    inside = 0.0

    @classmethod
    def timed(cls, function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            start = time.perf_counter()
            result = function(*args, **kwargs)
            cls.inside += time.perf_counter() - start
            return result

        return wrapper


class TimedNodeHook:
    """The hook looks for the user's line, and passes over frames of this name."""

    def __init__(self, hook):
        self.hook = hook

    def __call__(self, node):
        start = time.perf_counter()
        self.hook(node)
        Clock.inside += time.perf_counter() - start


def time_numgaps_hooks():
    for name in ("first", "before", "after"):
        setattr(ModuleTap, name, Clock.timed(getattr(ModuleTap, name)))
    for name in ("before_update", "after_update"):
        setattr(LoopMonitor, name, Clock.timed(getattr(LoopMonitor, name)))
    after_node = Clock.timed(BackwardPass._after_node)
    # The hook lets go of gradients that the engine frees in any run, so that is not counted.
    BackwardPass._after_node = lambda scan, *given: (scan._held, after_node(scan, *given))[1]
    hooks._note_line = TimedNodeHook(hooks._note_line)
    hooks._passes, hooks._end = Clock.timed(hooks._passes), Clock.timed(hooks._end)
    for name in ("on_gradient", "on_term"):
        register = getattr(autograd_graph, name)
        timed = lambda *args, register=register: register(*args[:-1], Clock.timed(args[-1]))  # noqa: E731
        setattr(autograd_graph, name, timed)


def config(stats, **schedule):
    feature = {"enabled": True, "tensors": TENSORS, "stats": stats, **schedule}
    return {"all": {"enabled": True, "layers": {"layer_types": ["all"]}, "LogTensorStats": feature}}


@contextlib.contextmanager
def unwatched(model, folder):
    yield lambda: None


def watched(settings, **options):
    @contextlib.contextmanager
    def variant(model, folder):
        with numgap.watch(model, settings, folder, **options) as watcher:
            yield watcher.step
        assert watcher.first_nan is None

    return variant


@contextlib.contextmanager
def hooked(model, log):
    log = Clock.timed(log)

    def hook(name):
        def after(module, args, output):
            log(name, "activation", args[0].detach())
            log(name, "weight", module.weight.detach())
            output.register_hook(lambda gradient: log(name, "gradient", gradient))

        return after

    layers = [(n, m) for n, m in model.named_modules() if isinstance(m, torch.nn.Linear | Conv1D)]
    handles = [module.register_forward_hook(hook(name)) for name, module in layers]
    yield
    for handle in handles:
        handle.remove()


@contextlib.contextmanager
def with_peer(model, folder):
    def log(layer, name, tensor):
        peer.base.log_tensor_stats(layer, tensor_name=name, tensor=tensor, skip_reduction=True)

    with hooked(model, log):
        yield peer.step


@contextlib.contextmanager
def with_torch(model, folder):
    values = []

    def log(layer, name, x):
        size = x.abs()
        largest, smallest = size.max(), size.masked_fill(size == 0, torch.inf).min()
        span = largest.log2() - smallest.log2()
        values.extend([x.min(), x.max(), x.mean(), x.std(), size.sum(), x.norm(), largest, span])

    with hooked(model, log):
        yield lambda: torch.stack(values).tolist()


IDLE = config(EIGHT, start_step=10**9)
VARIANTS = {
    "unwatched": unwatched,
    "unwatched again (the noise)": unwatched,
    "numgap, 8 statistics": watched(config(EIGHT)),
    "numgap, idle": watched(IDLE),
    "numgap, no config": watched(None),
    "numgap, no config, idle": watched(None, start_step=101),
    "numgap, idle with first_nan=every_layer": watched(IDLE, first_nan="every_layer"),
    "numgap, idle with first_nan=False": watched(IDLE, first_nan=False),
    "nvdlfw-inspect, its 6 statistics": with_peer,
    "separate torch calls, 8 statistics": with_torch,
}


def load(device):
    if device == "cpu":
        return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    with torch.device(device):
        return GPT2LMHeadModel(GPT2Config(n_embd=2048, n_layer=18, n_head=16)).bfloat16()


def timed_step(model, optimizer, tokens, end_step):
    wait = torch.cuda.synchronize if tokens.is_cuda else lambda: None
    wait()
    Clock.inside, start = 0.0, time.perf_counter()
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    Clock.timed(end_step)()
    wait()
    return time.perf_counter() - start, Clock.inside


def median_interval(values):
    """The middle 95% of the medians of resamples."""
    medians = [statistics.median(random.choices(values, k=len(values))) for _ in range(2000)]
    cuts = statistics.quantiles(medians, n=40)
    return cuts[0], cuts[-1]


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--batch", type=int, default=4 if device == "cpu" else 8)
    parser.add_argument("--length", type=int, default=128 if device == "cpu" else 1024)
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="variants with this in their name"
    )
    options = parser.parse_args()
    random.seed(0), torch.manual_seed(0)
    time_numgaps_hooks()
    model = load(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    seconds = {name: [] for name in VARIANTS if options.only in name or name == "unwatched"}
    with tempfile.TemporaryDirectory() as folder:
        peer.initialize(config(EIGHT[:6], freq=1), log_dir=folder, default_logging_enabled=True)
        for number in range(options.rounds + 1):
            shape = options.batch, options.length
            tokens = torch.randint(model.config.vocab_size, shape, device=device)
            for name in random.sample(list(seconds), len(seconds)):
                with VARIANTS[name](model, tempfile.mkdtemp(dir=folder)) as end_step:
                    # A run's first steps also scan the weights, and note them in the log.
                    for _ in range(2 * name.startswith("numgap")):
                        timed_step(model, optimizer, tokens[:1, :8], end_step)
                    taken = timed_step(model, optimizer, tokens, end_step)
                # The first round warms up.
                seconds[name] += [taken] * bool(number)
    plain = [whole for whole, _ in seconds.pop("unwatched")]
    print(
        f"{model.num_parameters() / 1e6:.0f}M parameters, {shape[0]} x {shape[1]} tokens, "
        f"{device}, {torch.get_num_threads()} threads: {statistics.median(plain):.3f} s a step"
    )
    for name, taken in seconds.items():
        inside = statistics.median(100 * part / (whole - part) for whole, part in taken)
        added = [100 * (one / other - 1) for (one, _), other in zip(taken, plain, strict=True)]
        low, high = median_interval(added)
        print(
            f"{name:40} inside {inside:5.2f}%   whole step {statistics.median(added):+5.1f}% "
            f"(95%: {low:+.1f} to {high:+.1f})"
        )


if __name__ == "__main__":
    main()
