"""`numgap.fix` beside a greedy search, which tries each change, keeps the best and repeats.

Both have the same four actions and their prices, search in the same simulation on the same 24
samples, and are judged on the real XNNPACK runtime on 8 others. The greedy result's SNR there is
the bar for `fix`. A further row shows `fix` with its default actions, which also fit tensors.
"""

import argparse
import contextlib
import heapq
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
from numgap.targets.executorch.target import PortableTarget
from numgap.targets.registry import find_target

ACTIONS = ("set_range", "quantize_dynamically", "widen_weights", "keep_float")


def greedy_plan(simulation, changes):
    """Takes the move that gains most for its price, in Minoux's lazy form of the search.

    After the first round, it tries a move again only when its last gain leads the rest.
    """
    plan, reached = {}, simulation.evaluate({}).snr_db

    def entry(number):
        move = simulation.moves.all[number]
        snr_db = simulation.evaluate(with_moves(plan, [move])).snr_db
        return (reached - snr_db) / simulation.moves.cost([move]), number, len(plan), snr_db

    queue = sorted(map(entry, range(len(simulation.moves.all))))
    while queue and len(plan) < changes:
        _, number, tried_with, snr_db = heapq.heappop(queue)
        if (move := simulation.moves.all[number]).slot in plan:
            continue
        if tried_with < len(plan):
            heapq.heappush(queue, entry(number))
        elif snr_db > reached:
            plan, reached = with_moves(plan, [move]), snr_db
    return plan


def greedy(model, samples, how, count):
    """The built result's SNR and size, and the numbers of changes and evaluations."""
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
        simulation = Simulation(run, recipe.seen(run.samples), ACTIONS, "size")
        plan = greedy_plan(simulation, count)
        changes = [
            Change(address.module, move.action, (address,), side, move.percentile)
            for move in plan.values()
            for address, side in move.tensors or [(move.address, None)]
        ]
        built = trials.attempt(changes)
        return built.judged.snr_db, built.size, len(changes), simulation.evaluations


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


def fixed(name, search, model, samples, **options):
    with search_timed() as seconds:
        ours = numgap.fix(model, samples[0], target="xnnpack", samples=samples, **options)
    effort = ours.evaluations, round(sum(seconds)), ours.builds
    row(name, search, ours.after_snr_db, ours.after_bytes, len(ours.changes), *effort)
    return ours


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--changes", type=int, default=6, help="how many the greedy search takes")
    arguments = parser.parse_args()
    print("| model | search | SNR (dB) | size (MB) | changes | evaluations | seconds | builds |")
    print("|---|---|---|---|---|---|---|---|")
    failures = 0
    for name in arguments.models:
        model, samples, how = WORKLOADS[name]()
        with search_timed() as seconds:
            bar, size, changes, evaluations = greedy(model, samples, how, arguments.changes)
        row(name, "greedy", bar, size, changes, evaluations, round(sum(seconds)), 2)
        with patch.object(PortableTarget, "remedies", ACTIONS):
            ours = fixed(name, "numgap, same actions", model, samples, min_snr=bar, **how)
        fixed(name, "numgap, default actions", model, samples, min_snr=bar, **how)
        row(name, "none", ours.before_snr_db, ours.before_bytes, 0, "", "", "")
        failures += not (ours.repaired and ours.evaluations * 10 <= evaluations)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
