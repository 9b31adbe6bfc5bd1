"""`numgap.fix` beside a greedy search that tries each layer in float, keeps the best and repeats.

Both search in the same simulation on the same 24 samples, and are judged on the real XNNPACK
runtime on 8 others. The greedy result's SNR there is the bar for `fix`.
"""

import argparse
import contextlib
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from repair_workloads import WORKLOADS

import numgap
from numgap.api.request import Request, quiet
from numgap.repair.bar import Bar, Budget
from numgap.repair.fitting.search import FitSearch
from numgap.repair.search.moves import with_moves
from numgap.repair.search.simulation import Simulation
from numgap.repair.trials import Trials
from numgap.results.recipe import Change, Recipe
from numgap.targets.registry import find_target


def greedy(model, samples, how, layers):
    """The built result's SNR and size, and the number of evaluations."""
    target, scheme = find_target("xnnpack"), how.get("quantize")
    recipe = Recipe("xnnpack", quantize=scheme or "custom", hold_out=4)
    given = {"quantize": scheme, "quantizer": how.get("quantizer"), "samples": samples}
    request = Request.of(model, samples[0], recipe=recipe, urgent_only=True, **given)
    with (
        quiet(),
        request.opened(target) as spec,
        tempfile.TemporaryDirectory() as folder,
    ):
        trials = Trials(spec, target, request.options, Path(folder), Bar(min_snr=0), Budget())
        run = trials.first.run
        simulation, plan = Simulation(run, recipe.seen(run.samples), ["keep_float"], "size"), {}
        for _ in range(layers):
            left = (move for move in simulation.moves.all if move.slot not in plan)
            plans = (with_moves(plan, [move]) for move in left)
            plan = max(plans, key=lambda plan: simulation.evaluate(plan).snr_db)
        changes = (Change(m.address.module, m.action, (m.address,)) for m in plan.values())
        built = trials.attempt(changes)
        return built.judged.snr_db, built.size, simulation.evaluations


@contextlib.contextmanager
def search_timed():
    """Adds up the processor time of the simulated evaluations, and of fitting."""
    seconds = []

    def timed(function):
        def wrapper(*args, **kwargs):
            start = time.process_time()
            outcome = function(*args, **kwargs)
            seconds.append(time.process_time() - start)
            return outcome

        return wrapper

    with (
        patch.object(Simulation, "evaluate", timed(Simulation.evaluate)),
        patch.object(FitSearch, "run", timed(FitSearch.run)),
    ):
        yield seconds


def row(name, search, snr_db, size, *rest):
    cells = [name, search, f"{snr_db:.1f}", f"{size / 1e6:.2f}", *map(str, rest)]
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--layers", type=int, default=6, help="how many the greedy search takes")
    arguments = parser.parse_args()
    print("| model | search | SNR (dB) | size (MB) | changes | evaluations | seconds | builds |")
    print("|---|---|---|---|---|---|---|---|")
    failures = 0
    for name in arguments.models:
        model, samples, how = WORKLOADS[name]()
        with search_timed() as seconds:
            bar, size, evaluations = greedy(model, samples, how, arguments.layers)
        row(name, "greedy", bar, size, arguments.layers, evaluations, round(sum(seconds)), 2)
        with search_timed() as seconds:
            ours = numgap.fix(
                model, samples[0], target="xnnpack", samples=samples, min_snr=bar, **how
            )
        effort = ours.evaluations, round(sum(seconds)), ours.builds
        row(name, "numgap", ours.after_snr_db, ours.after_bytes, len(ours.changes), *effort)
        row(name, "none", ours.before_snr_db, ours.before_bytes, 0, "", "", "")
        is_as_good = ours.repaired and ours.after_bytes <= size
        failures += not (is_as_good and ours.evaluations * 10 <= evaluations)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
